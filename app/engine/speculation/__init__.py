"""Speculative decoding: a round verifies guessed tokens in one pass, and yields those that the model samples too."""
