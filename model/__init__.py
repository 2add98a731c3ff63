"""The RWKV-7 network, its state pool and the runner that replays it from CUDA graphs."""
