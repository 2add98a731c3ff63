import os
import signal
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from backends import S3, Valkey

# Without a GPU the kernels run in Triton's interpreter, which has to be chosen before they are imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# With models this small, threads spend longer waiting for each other than working.
torch.set_num_threads(1)

# A shell's background jobs ignore Ctrl-C, which some tests press.
signal.signal(signal.SIGINT, signal.default_int_handler)

_EXTRAS = ("clients", "browser", "replicas")


def pytest_addoption(parser):
    parser.addoption("--require-extras", action="store_true", help="fail where a client, server or tool is missing")
    parser.addoption("--slow", action="store_true", help="also run the tests that take long without a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return _required(report, item) if any(map(item.get_closest_marker, _EXTRAS)) else report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _required((yield), collector)


def _required(report, node):
    if report.skipped and node.config.getoption("--require-extras"):
        report.outcome, report.longrepr = "failed", f"Skipped, but required: {report.longrepr[2]}"
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("slow") and not (torch.cuda.is_available() or item.config.getoption("--slow")):
        pytest.skip("takes long: add --slow")


@pytest.fixture(scope="session")
def reference():
    """The folder of small checkpoints with outputs from the official implementation."""
    if not (folder := os.environ.get("RWKV7_REFERENCE_DIR")):
        pytest.skip("RWKV7_REFERENCE_DIR is not set")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def scratch_data_folder(tmp_path_factory):
    """No test touches the user's own sessions. platformdirs reads this variable on Linux and macOS."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(scope="session")
def valkey_server(tmp_path_factory):
    with closing(Valkey(tmp_path_factory.mktemp("valkey"))) as server:
        yield server


@pytest.fixture
def valkey(valkey_server):
    """Running, empty, and with the settings of deploy/valkey.conf."""
    yield valkey_server
    valkey_server.reset()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with closing(S3(tmp_path_factory.mktemp("s3"))) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The environment leads S3 clients to it, and nowhere else."""
    import s3fs

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()  # a client keeps the environment that it was made in
    yield s3_server
    s3_server.resume()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def interpreter_loops():
    """Triton 3.6's interpreter takes a loop's bounds with int(array), which NumPy 2.4 refuses."""
    triton = sys.modules.get("triton")
    if triton and triton.__version__.startswith(("3.6.", "3.7.")) and not torch.cuda.is_available():
        from triton.runtime import interpreter

        patch = interpreter._patch_lang_tensor

        def patch_index(tensor, scope):
            patch(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        interpreter._patch_lang_tensor = patch_index
