"""A fast inference engine and server for RWKV-7 language models."""
