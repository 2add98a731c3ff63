"""The ways to run a network. `choice.py` picks one for the device."""
