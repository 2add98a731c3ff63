import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Closing an engine runs a full collection, which would walk all that torch has imported."""
    gc.freeze()
    yield
    gc.unfreeze()
