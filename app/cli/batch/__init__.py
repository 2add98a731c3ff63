"""`rwkv7 generate --input`: a file of requests in, and a file of results out."""
