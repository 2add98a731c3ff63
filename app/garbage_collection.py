"""Keeping the garbage collector's pauses short in a process that streams wait for."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# A collection takes time for each object that it looks at, and a thousand streams hold over 100,000. So the young are
# collected while they are few, and the old almost never: a request leaves no cycles. A high first threshold would not
# do, as it counts the growth of the heap: new streams replace old ones unnoticed, until all of them are young.
_THRESHOLDS = (1000, 1, 3000)


@contextmanager
def short_collections() -> Iterator[None]:
    """Collect little at a time, and leave out all that exists already, such as the imported modules."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*_THRESHOLDS)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()  # or Triton's bindings report what is frozen as leaks
        gc.set_threshold(*thresholds)
