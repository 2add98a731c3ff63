"""Each API that the server speaks: a body that reads a request, and a writer of its response."""
