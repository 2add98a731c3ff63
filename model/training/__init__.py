"""The gradient of a network's loss with respect to its starting state."""
