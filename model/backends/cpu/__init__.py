"""The backend for CPUs, on the compiled kernels of `kernels/cpu`."""
