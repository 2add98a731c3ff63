"""Setting a process up to hold thousands of streams."""

import contextlib
import gc
from collections.abc import Iterator

# A request leaves no cycles, so a collection only makes streams wait: 60 to 190 ms for a thousand of them. It starts
# when the heap has grown by this much, which takes some three thousand open streams.
_OBJECTS_PER_COLLECTION = 500_000


@contextlib.contextmanager
def many_streams() -> Iterator[None]:
    """Raise the limit on open files for good, and make garbage collections rare within the block."""
    _raise_file_limit()
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    gc.freeze()  # or each full collection would walk every imported module
    try:
        yield
    finally:
        gc.unfreeze()
        gc.set_threshold(*thresholds)


def _raise_file_limit() -> None:
    """Allow as many open files as the system does. Each stream is a socket, and the usual soft limit is 1,024."""
    with contextlib.suppress(ImportError, ValueError, OSError):  # Windows has no such limit, and macOS may refuse
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 10240) if hard == resource.RLIM_INFINITY else hard, hard))
