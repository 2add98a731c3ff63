"""Opening the stores that the options name."""

import logging
import sys
from contextlib import closing
from pathlib import Path

from rwkv7.options.sessions import SessionOptions
from rwkv7.sessions.errors import StoreDown, StoreError
from rwkv7.sessions.stores.base import Store
from rwkv7.sessions.stores.sqlite import SQLiteStore
from rwkv7.states.file_store import StateStore, is_url, missing_extra
from rwkv7.states.local import LocalFiles

logger = logging.getLogger(__name__)


def open_store(options: SessionOptions) -> Store:
    if not options.session_store:
        states = options.state_folder
        if states and not is_url(states):
            # Only an engine knows the budget.
            return SQLiteStore(options.log_file, make_room=LocalFiles(Path(states), sys.maxsize).free_disk_space)
        return SQLiteStore(options.log_file)
    try:
        from rwkv7.sessions.stores.valkey import ValkeyStore
    except ModuleNotFoundError as error:
        raise missing_extra("--session-store", error) from None
    return ValkeyStore(options.session_store, allow_lossy=options.allow_lossy_store)


def check_store(options: SessionOptions) -> None:
    """Refuse what is wrong with them before a model is loaded. An outage may pass, so it only gets a warning."""
    with closing(open_store(options)) as store:
        try:
            store.check()
        except StoreDown:
            logger.warning("Sessions cannot be used until the session store answers.")
        except StoreError as error:
            if options.session_store:
                raise
            raise StoreError(f"{error} It is {options.data_dir}, and --data-dir names another.") from None
    if options.state_store and options.state_folder:
        with closing(StateStore(options.state_folder)) as folder:
            try:
                folder.check()
            except ConnectionError:
                logger.warning("Histories will be read again until the state store answers.")
            except OSError as error:
                raise StoreError(f"--state-store cannot be used: {error.strerror}") from None
    elif options.session_store:
        logger.warning("Without --state-store, other replicas can neither load the states of this one nor erase them.")
