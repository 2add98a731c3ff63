"""Continuous batching: token ids in, text out."""
