"""One commit at a time, straight to a store."""

from rwkv7.sessions.stores.base import Commit


def commit(store, session, turns=(), shortens=False):
    """Returns whether it was written."""
    (result,) = store.commit([Commit(session, turns, shortens)])
    if isinstance(result, Exception):
        raise result
    return result
