"""What `rwkv7 bench` measures. It times the code that serves requests, never a path of its own."""
