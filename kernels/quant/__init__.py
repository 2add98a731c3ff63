"""Quantised weights and activations: their layouts, conversions and products."""
