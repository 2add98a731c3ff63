"""Turning tools and response formats into the grammars that the engine follows."""
