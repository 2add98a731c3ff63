"""Training a starting state: examples, their tokens, the loop and its plot."""
