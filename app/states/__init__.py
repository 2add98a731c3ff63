"""Recurrent states at rest: their names, the books of the cache, and files in a folder or in S3."""
