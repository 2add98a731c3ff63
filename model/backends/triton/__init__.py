"""The backend for NVIDIA GPUs: Triton kernels, replayed from CUDA graphs."""
