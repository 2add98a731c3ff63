"""What keeps a server's memory bounded under any load: of connections, bodies, the queue and results."""
