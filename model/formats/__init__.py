"""The ways to store a weight matrix. `choice.py` picks one from the options."""
