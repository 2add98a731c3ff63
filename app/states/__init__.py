"""Recurrent states at rest: their names, the cache, and files in a folder or in S3."""
