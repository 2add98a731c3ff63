"""The network, its states, and the runner that takes batches through it. Start reading at `network.py`."""
