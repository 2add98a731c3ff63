"""Sharing out room in the queue, so that no client can fill it against the others."""

from collections import Counter

_LARGE_SHARE = 64  # a request is large if it takes more than one part in this many of the limit


class Quota:
    """Counts an amount that requests hold, such as sequences or tokens, against a limit.

    Large requests and small ones each have the whole limit, so a few large ones never keep a small one out. A request
    gets in while its kind has any room, so a large one is never refused for good. Past that, it still gets in if its
    owner stays within an equal share.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._most_small = max(1, limit // _LARGE_SHARE)
        self._small = _Pool()
        self._large = _Pool()

    def has_room(self, owner: str, amount: int) -> bool:
        pool = self._pool(amount)
        if pool.total < self._limit:
            return True
        owners = len(pool.by_owner) + (owner not in pool.by_owner)
        return pool.by_owner[owner] + amount <= self._limit // owners

    def take(self, owner: str, amount: int) -> None:
        self._pool(amount).add(owner, amount)

    def release(self, owner: str, amount: int) -> None:
        self._pool(amount).add(owner, -amount)

    def _pool(self, amount: int) -> "_Pool":
        return self._small if amount <= self._most_small else self._large


class _Pool:
    def __init__(self) -> None:
        self.total = 0
        self.by_owner: Counter[str] = Counter()

    def add(self, owner: str, amount: int) -> None:
        self.total += amount
        self.by_owner[owner] += amount
        if not self.by_owner[owner]:
            del self.by_owner[owner]
