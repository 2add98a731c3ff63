"""How many threads to run, and keeping PyTorch's own out of their way."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import torch


def usable_cores(root: Path = Path("/")) -> int:
    """Return the physical cores that this process may keep busy. OMP_NUM_THREADS can lower the number."""
    limits = [torch.get_num_threads(), *_quotas(root)]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len({_core_of(cpu, root) for cpu in os.sched_getaffinity(0)}))
    return max(round(min(limits)), 1)


def _core_of(cpu: int, root: Path) -> str:
    """Return a name that the hardware threads of one core share."""
    return _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)


def _quotas(root: Path) -> Iterator[float]:
    """Yield the CPU limits of the process's control groups and their ancestors, in cores."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / ancestor
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # version 1, or 2
            quota, _, period = " ".join(_read(folder / name) for name in files).partition(" ")
            if quota.isdigit():
                yield int(quota) / int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


@contextlib.contextmanager
def torch_on_this_thread_only() -> Iterator[None]:
    """Keep this thread's PyTorch operations off PyTorch's pool, whose threads spin for milliseconds after each."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    # That also set the default for threads that have yet to use PyTorch, which another thread can put back.
    other = threading.Thread(target=torch.set_num_threads, args=(threads,))
    other.start()
    other.join()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
