"""The error of everything between a model's name and its weights in memory."""


class LoadError(Exception):
    """A model cannot be loaded. The message is one line with the cause and the remedy."""
