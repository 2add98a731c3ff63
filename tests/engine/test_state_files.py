import os
import random

import numpy as np
import pytest
import safetensors.numpy

from rwkv7.engine import state_file
from rwkv7.engine.messages import Snapshot
from rwkv7.engine.state_file import StateFileError, StoredState
from rwkv7.engine.state_folder import StateFolder

RNG = np.random.default_rng(0)
STATE = StoredState("f0", 9, RNG.random((2, 2, 8), np.float32), RNG.random((2, 2, 4, 4)).astype(np.float16))
SIZE = len(state_file.dump(STATE))


def test_the_library_reads_what_we_write():
    tensors = safetensors.numpy.load(state_file.dump(STATE, b"text"))
    assert np.array_equal(tensors["shifts"], STATE.shifts)
    assert np.array_equal(tensors["wkv"], STATE.wkv)
    assert tensors["log"].tobytes() == b"text"
    assert state_file.parse(state_file.dump(None, b"text")) == (None, b"text")


def test_no_damage_changes_a_tensor_unnoticed():
    data, rng = state_file.dump(STATE, b"text"), random.Random(0)
    refused = 0
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ rng.randrange(1, 256)]) + data[at + 1 :]):
            try:
                state, log = state_file.parse(damaged)
            except StateFileError:
                refused += 1
            else:
                assert (state.shifts.tobytes(), state.wkv.tobytes()) == (STATE.shifts.tobytes(), STATE.wkv.tobytes())
                assert log == b"text"
    assert refused > 1.9 * len(data)


def test_a_newer_format_and_another_kind_of_file_are_named():
    with pytest.raises(StateFileError, match="version 2, which needs a newer rwkv7"):
        state_file.parse(state_file.dump(STATE).replace(b'"version":"1"', b'"version":"2"'))
    with pytest.raises(StateFileError, match="not written by rwkv7"):
        state_file.parse(safetensors.numpy.save({"wkv": STATE.wkv}))


def test_an_interrupted_write_keeps_the_old_state_and_a_finished_one_replaces_it(tmp_path, monkeypatch):
    folder, old, new = StateFolder(tmp_path), Snapshot(9, "aa", "01"), Snapshot(9, "aa", "02")
    folder.open_group("aa")
    folder.write(old, STATE)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(os, "fsync", lambda descriptor: 1 / 0)
        folder.write(new, STATE)
    assert (folder.read(old).fingerprint, folder.read(new)) == ("f0", None)
    folder.write(new, STATE)
    assert [file.name for file in tmp_path.rglob("*.*")] == ["02.safetensors"]


def test_a_late_write_cannot_undo_an_erase(tmp_path):
    folder = StateFolder(tmp_path)
    folder.open_group("aa")
    folder.erase("aa")
    with pytest.raises(FileNotFoundError):
        folder.write(Snapshot(9, "aa", "01"), STATE)


def test_the_files_used_longest_ago_make_room(tmp_path):
    folder, snapshots = StateFolder(tmp_path, budget=4 * SIZE), [Snapshot(9, f"{i:02x}", "01") for i in range(12)]
    for age, snapshot in enumerate(snapshots):
        folder.open_group(snapshot.group)
        folder.write(snapshot, STATE)
        os.utime(next(tmp_path.glob(f"*/{snapshot.group}/*")), (age, age))
        assert folder.read(snapshots[0])
        assert folder.room().used == sum(file.stat().st_size for file in tmp_path.rglob("*.*")) <= 4 * SIZE
    assert folder.present(snapshots)[-2:] == snapshots[-2:]


@pytest.mark.parametrize("group", ["..", "a/b", ""])
def test_only_hex_names_a_folder(tmp_path, group):
    with pytest.raises(ValueError, match="cannot name a state"):
        StateFolder(tmp_path).erase(group)
