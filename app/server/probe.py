"""The image's health check, which has no curl: exits with 0 if the server in this container is healthy."""

import os
import sys
from http.client import HTTPConnection

if __name__ == "__main__":
    port = os.environ.get("RWKV7_PORT", "")
    host = os.environ.get("RWKV7_HOST") or "0.0.0.0"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    connection = HTTPConnection(host, int(port) if port.isdigit() else 8000, timeout=4)
    try:
        connection.request("GET", "/health")
        response = connection.getresponse()
    except OSError as error:
        sys.exit(f"No answer on port {connection.port}: {error}")
    sys.exit(0 if response.status == 200 else response.read().decode())
