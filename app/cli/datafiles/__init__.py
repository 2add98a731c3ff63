"""Reading the data files that people bring: from bytes to text, to rows, and to messages or examples."""
