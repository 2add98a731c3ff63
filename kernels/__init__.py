"""The operations of a forward pass. Each has its formula, Triton kernel, launcher and PyTorch reference.

Launchers write into their caller's buffers. They never allocate or read back, so CUDA graphs can capture them.
"""
