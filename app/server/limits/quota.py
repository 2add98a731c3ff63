"""Sharing out room in the queue, so that no client can fill it against the others."""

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
        # Each of these has small requests first, and then large ones.
        self._totals = [0, 0]
        self._by_owner: list[dict[str, int]] = [{}, {}]

    def has_room(self, owner: str, amount: int) -> bool:
        is_large = amount > self._most_small
        if self._totals[is_large] < self._limit:
            return True
        held = self._by_owner[is_large]
        owners = len(held) + (owner not in held)
        return held.get(owner, 0) + amount <= self._limit // owners

    def add(self, owner: str, amount: int) -> None:
        is_large = abs(amount) > self._most_small
        self._totals[is_large] += amount
        held = self._by_owner[is_large]
        held[owner] = held.get(owner, 0) + amount
        if not held[owner]:
            del held[owner]

    def remove(self, owner: str, amount: int) -> None:
        self.add(owner, -amount)
