"""`dataclasses.replace` for the path of a request, which makes five to ten such copies."""

from typing import TYPE_CHECKING

__all__ = ["replace"]

if TYPE_CHECKING:
    from dataclasses import replace  # whose fields mypy checks
else:

    def replace(original, /, **changes):
        """Copy a dataclass with changes. It skips `__init__`, which is slow if the class is frozen."""
        copy = object.__new__(type(original))
        vars(copy).update(vars(original), **changes)
        if hasattr(copy, "__post_init__"):
            copy.__post_init__()
        return copy
