import json
import os
import stat
import subprocess
import sys
import time
import zlib

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tinygrad_rl as tg
from tinygrad_rl.training.checkpoint_file import read_checkpoint, write_checkpoint

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links and permissions")

DTYPES = st.sampled_from(["<f8", ">f8", "f4", "f2", "i8", ">i4", "u1", "?"])
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
KEYS = st.text(max_size=3) | st.sampled_from(["$array", "a/b", "a", "b", "__metadata__", 1, (2,)])
STATES = st.recursive(
    ARRAYS | ARRAYS.map(np.transpose) | st.none() | st.integers() | st.floats() | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS, inner, max_size=4)
    ),
    max_leaves=10,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def round_trip(path, state):
    write_checkpoint(path, state, kind="test")
    return read_checkpoint(path, kind="test").state


def rewrite_metadata(path, **changes):
    with safetensors.safe_open(path, "np") as file:
        metadata, tensors = file.metadata(), file.get_tensors()
    safetensors.numpy.save_file(tensors, path, metadata | changes)


def assert_alike(ours, theirs):
    if isinstance(theirs, np.ndarray):
        assert (ours.shape, ours.dtype.name) == (theirs.shape, theirs.dtype.name)
        np.testing.assert_array_equal(ours, theirs)
        return
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(theirs, (list, tuple)):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    else:
        assert repr(ours) == repr(theirs)


@given(STATES)
def test_any_state_comes_back_the_same(tmp_path_factory, state):
    assert_alike(round_trip(tmp_path_factory.getbasetemp() / "any", state), state)


def test_awkward_layouts_names_and_numbers_come_back_the_same(path):
    table = np.arange(12.0).reshape(3, 4)
    state = {
        "views": [table.T, table[::2, ::-1], np.broadcast_to(table[0], (2, 4)), np.array(2.5)],
        "a/b": np.ones(1),
        "a": {"b": np.zeros(1)},
        "__metadata__": np.ones(2),
        "tags": {"$array": "views/0", "$float": -np.inf},
        "rng": np.random.default_rng(0).bit_generator.state,
    }
    assert_alike(round_trip(path, state), state)


def test_the_file_is_what_the_docs_describe(path):
    write_checkpoint(path, {"w": np.array([[1.0, 2.0]], "f4"), "x": np.inf}, kind="test", version=3)
    text = '{"w":{"$array":"w"},"x":{"$float":"inf"}}'
    summed = f"1\ntest\n3\n{text}\nw\nf4\n1,2\n".encode() + bytes.fromhex("0000803f00000040")
    with safetensors.safe_open(path, "np") as file:
        assert file.get_tensor("w").tolist() == [[1, 2]]
        assert file.metadata() == {
            "format": "tinygrad_rl",
            "format_version": "1",
            "kind": "test",
            "kind_version": "3",
            "state": text,
            "crc32": f"{zlib.crc32(summed):08x}",
        }


@pytest.mark.parametrize("bad", [print, {1}, np.array([1j]), np.array([None]), np.ma.ones(2)])
def test_what_would_need_pickle_is_refused_and_the_earlier_file_stays(path, bad):
    write_checkpoint(path, 1, kind="test")
    with pytest.raises(tg.ArgumentError, match="Cannot save outer/0, a"):
        write_checkpoint(path, {"outer": [bad]}, kind="test")
    assert read_checkpoint(path, kind="test").state == 1


def test_every_truncation_is_refused(path):
    write_checkpoint(path, {"w": np.arange(3.0)}, kind="test")
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(tg.CheckpointError, match="truncated"):
            read_checkpoint(path, kind="test")


@pytest.mark.parametrize("bit", [1, 16])
def test_a_flipped_bit_anywhere_is_refused(path, bit):
    write_checkpoint(path, {"w": np.arange(3.0), "lr": 0.5}, kind="test")
    whole = path.read_bytes()
    for k in range(len(whole)):
        path.write_bytes(whole[:k] + bytes([whole[k] ^ bit]) + whole[k + 1 :])
        with pytest.raises(tg.CheckpointError):
            read_checkpoint(path, kind="test")


def test_foreign_files_are_refused(path):
    safetensors.numpy.save_file({"w": np.ones(2)}, path)
    with pytest.raises(tg.CheckpointError, match="did not write"):
        read_checkpoint(path, kind="test")
    with path.open("wb") as file:
        np.savez(file, w=np.ones(2))
    with pytest.raises(tg.CheckpointError, match="not a tinygrad_rl checkpoint"):
        read_checkpoint(path, kind="test")
    path.write_text(json.dumps({"weights": [1, 2, 3]}))
    with pytest.raises(tg.CheckpointError, match="not a tinygrad_rl checkpoint"):
        read_checkpoint(path, kind="test")


def test_a_newer_format_is_told_from_damage(path):
    write_checkpoint(path, 1, kind="test")
    rewrite_metadata(path, format_version="2")
    with pytest.raises(tg.CheckpointError, match=r"format version 2.*Upgrade"):
        read_checkpoint(path, kind="test")


def test_a_kind_reads_its_older_layouts_and_refuses_newer_ones_and_other_kinds(path):
    write_checkpoint(path, 1, kind="test", version=2)
    assert read_checkpoint(path, kind="test", version=3).version == 2
    with pytest.raises(tg.CheckpointError, match="test layout version 2"):
        read_checkpoint(path, kind="test", version=1)
    with pytest.raises(tg.CheckpointError, match="kind 'test', and 'dqn' was expected"):
        read_checkpoint(path, kind="dqn", version=2)


def test_a_missing_file_and_a_folder_are_named(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        read_checkpoint(path, kind="test")
    with pytest.raises(tg.ArgumentError, match="folder"):
        write_checkpoint(path.parent, 1, kind="test")


def test_missing_folders_are_made_and_nothing_else_is_left(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert round_trip("~/new folder/é", 1) == 1
    assert [file.name for file in tmp_path.rglob("*")] == ["new folder", "é"]


@posix_only
def test_links_and_permissions_are_kept_as_by_an_ordinary_write(path):
    (ordinary := path.with_name("ordinary")).touch()
    write_checkpoint(path, 1, kind="test")
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    write_checkpoint(link, 2, kind="test")
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640
    assert read_checkpoint(path, kind="test").state == 2


def test_a_failed_write_leaves_the_earlier_file_and_no_litter(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    write_checkpoint(path, 1, kind="test")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_checkpoint(path, 2, kind="test")
    assert read_checkpoint(path, kind="test").state == 1
    assert list(path.parent.iterdir()) == [path]


@posix_only
def test_a_save_by_another_process_during_a_read_is_not_taken_for_damage(path, monkeypatch):
    def save_then_open(*args, **settings):
        monkeypatch.undo()
        write_checkpoint(path, {"new": np.ones(5)}, kind="test")
        return safetensors.safe_open(*args, **settings)

    write_checkpoint(path, {"old": np.zeros(2)}, kind="test")
    monkeypatch.setattr(safetensors, "safe_open", save_then_open)
    assert_alike(read_checkpoint(path, kind="test").state, {"new": np.ones(5)})


SAVER = """
import itertools, sys, numpy as np, tinygrad_rl as tg
for number in itertools.count(1):
    tg.save({"number": number, "w": np.full(2_000_000, number)}, sys.argv[1])
"""


def test_a_save_that_is_killed_leaves_the_earlier_file_whole(tmp_path):
    def is_writing(folder):
        return any(name.startswith(".tmp") for name in os.listdir(folder))

    for attempt in range(20):
        path = tmp_path / str(attempt) / "state.safetensors"
        tg.save({"number": 0, "w": np.zeros(3)}, path)
        with subprocess.Popen([sys.executable, "-c", SAVER, path]) as saver:
            deadline = time.monotonic() + 60
            while not is_writing(path.parent) and time.monotonic() < deadline:
                assert saver.poll() is None
                time.sleep(0.001)
            saver.kill()
        state = tg.load(path)
        assert (state["w"] == state["number"]).all()
        if is_writing(path.parent):  # the draft is still there, so the kill came during a save
            return
    pytest.fail("No kill came during a save.")
