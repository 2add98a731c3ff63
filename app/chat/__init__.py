"""The chat template."""
