"""The path of a request, shared by the server, the Python API and the command line."""
