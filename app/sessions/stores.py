"""Opening the stores that the options name."""

import logging
from contextlib import closing

from rwkv7.engine.state_folder import StateFolder, missing_extra
from rwkv7.sessions.errors import StoreDown, StoreError
from rwkv7.sessions.options import SessionOptions
from rwkv7.sessions.sqlite_store import SQLiteStore
from rwkv7.sessions.store import Store

logger = logging.getLogger(__name__)


def open_store(options: SessionOptions) -> Store:
    if not options.session_store:
        return SQLiteStore(options.log_file)
    try:
        from rwkv7.sessions.valkey_store import ValkeyStore
    except ModuleNotFoundError as error:
        raise missing_extra("--session-store", error) from None
    return ValkeyStore(options.session_store)


def check_store(options: SessionOptions) -> None:
    """Refuse what is wrong with them before a model is loaded. An outage may pass, so it only gets a warning."""
    with closing(open_store(options)) as store:
        try:
            store.check()
        except StoreDown:
            logger.warning("Sessions cannot be used until the session store answers. Its settings were not checked.")
    if options.state_store and options.state_folder:
        with closing(StateFolder(options.state_folder)) as folder:
            try:
                folder.check()
            except ConnectionError:
                logger.warning("Histories will be read again until the state store answers.")
            except OSError as error:
                raise StoreError(f"--state-store cannot be used: {error.strerror}") from None
    elif options.session_store:
        logger.warning("Without --state-store, other replicas can neither load the states of this one nor erase them.")
