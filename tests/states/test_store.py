import contextlib
import itertools
import os
import random

import numpy as np
import pytest
import safetensors.numpy
from backends import eventually

from rwkv7.errors import EngineError
from rwkv7.states import file as state_file
from rwkv7.states.file import StateFileError, StoredState
from rwkv7.states.file_store import StateStore
from rwkv7.states.state_ref import StateRef

RNG = np.random.default_rng(0)
TENSORS = {"shifts": RNG.random((2, 2, 8), np.float32), "wkv": RNG.random((2, 2, 4, 4)).astype(np.float16)}
STATE = StoredState("f0", 9, TENSORS)
SIZE = len(state_file.dump(STATE))


def test_the_library_reads_what_we_write():
    tensors = safetensors.numpy.load(state_file.dump(STATE, b"text"))
    assert np.array_equal(tensors["shifts"], TENSORS["shifts"])
    assert np.array_equal(tensors["wkv"], TENSORS["wkv"])
    assert tensors["log"].tobytes() == b"text"
    assert state_file.parse(state_file.dump(None, b"text")) == (None, b"text")


def test_a_state_may_have_other_tensors_and_their_order_changes_no_byte():
    tensors = TENSORS | {"keys": np.ones((2, 3), np.float16)}
    data = state_file.dump(StoredState("f0", 9, tensors))
    assert data == state_file.dump(StoredState("f0", 9, dict(reversed(tensors.items()))))
    assert state_file.parse(data)[0].shapes == {"shifts": (2, 2, 8), "wkv": (2, 2, 4, 4), "keys": (2, 3)}


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_is_finite_agrees_with_numpy(dtype):
    largest = np.finfo(dtype).max
    for value in (0.0, -0.0, -1, largest, -largest, np.inf, -np.inf, np.nan, -np.nan):
        state = StoredState("f0", 9, TENSORS | {"wkv": np.array([1, value, -1], dtype)})
        assert state.is_finite() == np.isfinite(value)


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
                assert sorted(map(bytes, state.tensors.values())) == sorted(map(bytes, TENSORS.values()))
                assert log == b"text"
    assert refused > 1.9 * len(data)


def test_a_newer_format_and_another_kind_of_file_are_named():
    with pytest.raises(StateFileError, match="version 2, which needs a newer rwkv7"):
        state_file.parse(state_file.dump(STATE).replace(b'"version":"1"', b'"version":"2"'))
    with pytest.raises(StateFileError, match="not written by rwkv7"):
        state_file.parse(safetensors.numpy.save({"wkv": TENSORS["wkv"]}))


def test_an_interrupted_write_keeps_the_old_state_and_a_finished_one_replaces_it(tmp_path, monkeypatch):
    folder, old, new = StateStore(tmp_path), StateRef(9, "aa", "01"), StateRef(9, "aa", "02")
    folder.open_group("aa")
    folder.write(old, STATE)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(os, "fsync", lambda descriptor: 1 / 0)
        folder.write(new, STATE)
    assert (folder.read(old).fingerprint, folder.read(new)) == ("f0", None)
    folder.write(new, STATE)
    assert [file.name for file in tmp_path.rglob("*.*")] == ["02.safetensors"]


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.replicas)])
def place(request, tmp_path):
    """A location, and a function that gives the names of all its files."""
    if request.param == "folder":
        return tmp_path, lambda: [file.name for file in tmp_path.rglob("*") if file.is_file()]
    s3 = request.getfixturevalue("s3")
    url = s3.new_url()
    return url, lambda: s3.names(url)


def test_what_one_process_writes_another_reads_and_replaces(place):
    location, files = place
    ours, theirs = StateStore(location), StateStore(location)
    old, new, neighbour = StateRef(9, "aa", "01"), StateRef(9, "aa", "02"), StateRef(9, "aab", "01")
    ours.check()
    assert not files()
    for state_ref in (old, neighbour):
        ours.open_group(state_ref.group)
        ours.write(state_ref, STATE)
    assert np.array_equal(theirs.read(old).tensors["wkv"], TENSORS["wkv"])
    theirs.write(new, STATE)
    assert ours.present([old, new, neighbour]) == [new, neighbour] and ours.read(old) is None
    theirs.erase("aa")
    assert ours.present([old, new, neighbour]) == [neighbour]


def test_a_late_write_cannot_undo_an_erase(place):
    location, files = place
    folder = StateStore(location)
    folder.open_group("aa")
    folder.write(StateRef(9, "aa", "01"), STATE)
    StateStore(location).erase("aa")
    with pytest.raises(FileNotFoundError):
        folder.write(StateRef(9, "aa", "02"), STATE)
    assert not files()


@pytest.mark.replicas
@pytest.mark.parametrize(("outer", "inner"), [("write", "erase"), ("erase", "write")])
def test_in_a_bucket_an_erase_wins_wherever_it_meets_a_write(s3, outer, inner):
    def write(folder):
        with contextlib.suppress(FileNotFoundError):
            folder.write(StateRef(9, "aa", "02"), STATE)

    actions = {"write": write, "erase": lambda folder: folder.erase("aa")}
    for interrupted in range(4):  # each of the two makes four requests
        url, calls = s3.new_url(), itertools.count()
        ours, theirs = StateStore(url), StateStore(url)
        ours.open_group("aa")
        ours.write(StateRef(9, "aa", "01"), STATE)

        def call(*arguments, real=ours._files._call, calls=calls, at=interrupted, theirs=theirs, **named):
            if next(calls) == at:
                actions[inner](theirs)
            return real(*arguments, **named)

        ours._files._call = call
        actions[outer](ours)
        assert next(calls) > interrupted and not s3.names(url)


@pytest.mark.slow
@pytest.mark.replicas
def test_a_hung_bucket_is_a_miss_and_refuses_to_erase_until_it_is_back(s3):
    folder, state_ref = StateStore(s3.new_url()), StateRef(9, "aa", "01")
    folder.open_group("aa")
    folder.write(state_ref, STATE)
    s3.hang()
    for _ in range(1000):  # which would take hours if each waited
        assert (folder.present([state_ref]), folder.read(state_ref)) == ([], None)
    for call in (lambda: folder.erase("aa"), lambda: folder.write(state_ref, STATE)):
        with pytest.raises(ConnectionError):
            call()
    s3.resume()
    assert eventually(lambda: folder.read(state_ref)).fingerprint == "f0"


@pytest.mark.parametrize("url", ["s3://key:hunter2@states", "s3://states?key=hunter2", "s3://", "ftp://hunter2"])
def test_a_wrong_url_is_refused_without_being_repeated(url):
    with pytest.raises(EngineError, match="must be a folder, or s3://") as caught:
        StateStore(url)
    assert "hunter2" not in str(caught.value)


def test_trimming_leaves_the_other_files_of_a_folder(tmp_path):
    (theirs := tmp_path / "hf/model/weights.safetensors").parent.mkdir(parents=True)
    theirs.write_bytes(b"weights")
    assert StateStore(tmp_path, budget=0).room().used == 0 and theirs.exists()


def test_the_files_used_longest_ago_make_room(tmp_path):
    folder, state_refs = StateStore(tmp_path, budget=4 * SIZE), [StateRef(9, f"{i:02x}", "01") for i in range(12)]
    for age, state_ref in enumerate(state_refs):
        folder.open_group(state_ref.group)
        folder.write(state_ref, STATE)
        os.utime(next(tmp_path.glob(f"*/{state_ref.group}/*")), (age, age))
        assert folder.read(state_refs[0])
        assert folder.room().used == sum(file.stat().st_size for file in tmp_path.rglob("*.*")) <= 4 * SIZE
    assert folder.present(state_refs)[-2:] == state_refs[-2:]


@pytest.mark.parametrize("group", ["..", "a/b", ""])
def test_only_hex_names_a_folder(tmp_path, group):
    with pytest.raises(ValueError, match="cannot name a state"):
        StateStore(tmp_path).erase(group)


def test_files_and_folders_are_private_and_older_ones_become_so(tmp_path):
    (older := tmp_path / "data/states/bb/bb/01.safetensors").parent.mkdir(parents=True)
    older.touch()
    older.chmod(0o644)
    for root in (tmp_path / "data/states", tmp_path / "new/states"):
        folder = StateStore(root)
        folder.open_group("aa")
        folder.write(StateRef(9, "aa", "01"), STATE)
    private = [older, older.parent, tmp_path / "new", *(tmp_path / "new").rglob("*")]
    assert [path.stat().st_mode & 0o077 for path in private] == [0] * 7
