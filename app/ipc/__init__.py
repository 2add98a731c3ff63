"""Child processes, and the channel that joins them to their parent."""
