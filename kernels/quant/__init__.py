"""Quantising to eight bits, and products with quantised weights."""
