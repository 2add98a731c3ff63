"""The process that reads and writes state files. A local folder stands in for the bucket."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest
from calls import named

from rwkv7.ipc.child_process import UnrecoverableError
from rwkv7.states import s3_process
from rwkv7.states.file import StoredState
from rwkv7.states.file_store import StateStore
from rwkv7.states.s3_process import S3Process

STATE_REF = named([1, 2, 3])
STATE = StoredState("weights", 3, {"shifts": np.ones((2, 2, 8), np.float16), "wkv": np.arange(2**18, dtype=np.float32)})


def child():
    (found,) = (each for each in multiprocessing.active_children() if each.name == "rwkv7-s3")
    return psutil.Process(found.pid)


def test_calls_survive_two_deaths_of_the_process_and_fail_from_the_third(tmp_path):
    StateStore(tmp_path).open_group(STATE_REF.group)
    with closing(S3Process(str(tmp_path), 4)) as files, ThreadPoolExecutor(4) as pool:
        files.write(STATE_REF, STATE)
        with pytest.raises(FileNotFoundError):
            files.write(named([1, 2, 3], "ff"), STATE)
        for _ in range(2):
            child().kill()
            for state in pool.map(files.read, [STATE_REF] * 8):
                np.testing.assert_array_equal(state.tensors["wkv"], STATE.tensors["wkv"])
        child().kill()
        for call in [pool.submit(files.present, [STATE_REF]) for _ in range(8)]:
            with pytest.raises(UnrecoverableError, match="died 3 times"):
                call.result(60)


def test_a_frozen_process_is_replaced(tmp_path, monkeypatch):
    with closing(S3Process(str(tmp_path), 1)) as files:
        frozen = child()
        frozen.suspend()
        monkeypatch.setattr(s3_process, "_ANSWER_SECONDS", 0.05)
        # The new process needs its usual time to start.
        monkeypatch.setattr(
            s3_process.log, "warning", lambda *_: monkeypatch.setattr(s3_process, "_ANSWER_SECONDS", 60)
        )
        assert files.present([STATE_REF]) == []
        assert not frozen.is_running()
