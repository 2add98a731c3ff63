"""Softmax attention over a ring of keys and values, for drafters and hybrid models."""
