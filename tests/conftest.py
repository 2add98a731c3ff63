import os
from pathlib import Path

import pytest
import torch

# Without a GPU the kernels run in Triton's interpreter, which has to be chosen before they are imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def reference():
    """The folder of small checkpoints with outputs from the official implementation."""
    if not (folder := os.environ.get("RWKV7_REFERENCE_DIR")):
        pytest.skip("RWKV7_REFERENCE_DIR is not set")
    return Path(folder)
