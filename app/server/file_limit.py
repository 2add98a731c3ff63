"""The limit on open files. Each stream is a socket, and the usual soft limit is 1,024."""

import contextlib


def raise_file_limit() -> None:
    """Allow as many open files as the system does."""
    with contextlib.suppress(ImportError, ValueError, OSError):  # Windows has no such limit, and macOS may refuse
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 10240) if hard == resource.RLIM_INFINITY else hard, hard))
