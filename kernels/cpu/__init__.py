"""Compiled CPU kernels. They need only NumPy and Numba.

The language:  `target` (the processor), `tiles` (values in vector registers), `pointers` (memory), `dot`, `functions`.
The runtime:   `arguments`, `compiler` and `object_cache`; `program`, whose `tasks` the `threads` share; `buffers`.
The weights:   `encoding` (their formats), `panels` (dense) and `strips` (sparse).
The kernels:   `embed`, `norm`, `rounding`, `matmul`, `sparse`, `wkv`, `attention` and `sample`.

A kernel is a function of one task. Its launcher runs nothing: it returns launches, from which a `Program` is built
once and then run for any number of rows. Each output is computed by one task, in an order that depends on neither the
other rows nor the threads, so a row's results are the same to the last bit in every batch.
"""
