"""The small kernels between a drafter's products."""
