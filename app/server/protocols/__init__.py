"""The request bodies and response formats of each API. All of them translate to the same service."""
