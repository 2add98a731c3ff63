"""One operation a file: its formula, Triton kernel, launcher and plain PyTorch twin."""
