"""File contents: round trips, corruption, and the samples of each released format."""

import io
import json
import shutil
import tempfile
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from stopwatch_es import CheckpointError, FileSaver, Monitor, Saver, TopKSaver, describe
from tests.support import ROOT, observe_values

dtypes = hnp.scalar_dtypes() | hnp.unicode_string_dtypes() | hnp.byte_string_dtypes()  # of both byte orders
plain_arrays = hnp.arrays(dtypes, hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
leaves = st.one_of(
    plain_arrays,
    plain_arrays.map(np.transpose),
    plain_arrays.map(lambda array: array[::2] if array.ndim else array[()]),
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text("aé가 "),
)


def make_tree_strategy(leaves, keys):
    def make_container_strategy(inner):
        dicts = st.dictionaries(keys, inner, max_size=3)
        return st.lists(inner, max_size=3) | st.tuples(inner, inner) | dicts | dicts.map(OrderedDict)

    return st.recursive(leaves, make_container_strategy, max_leaves=8).filter(lambda tree: tree is not None)


def assert_trees_equal(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_trees_equal(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_trees_equal(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape, repr(actual.tolist())) == (
            expected.dtype,
            expected.shape,
            repr(expected.tolist()),
        )
    else:
        assert repr(actual) == repr(expected)


@given(make_tree_strategy(leaves, st.sampled_from(["w", "file", "allow_pickle", "층 1", "", "a.b", 7])))
def test_npz_round_trips_ordinary_trees(tree):
    with tempfile.TemporaryDirectory() as directory:
        with Monitor(saver=FileSaver(f"{directory}/best.npz")) as monitor:
            monitor.should_stop(1, tree)
        assert_trees_equal(FileSaver(f"{directory}/best.npz").load(), tree)


unusual_keys = st.text(st.characters()) | st.sampled_from(
    ["a", "a.npy", "a/a", "a\0", "\ud800", "..", "/", "arr_0", 0]
)


@given(
    make_tree_strategy(leaves | st.integers() | st.text() | st.binary() | st.complex_numbers(), unusual_keys)
)
def test_npz_round_trips_or_rejects_any_tree(tree):
    with (
        tempfile.TemporaryDirectory() as directory,
        Monitor(saver=FileSaver(f"{directory}/best.npz")) as monitor,
    ):
        try:
            monitor.should_stop(1, tree)
        except (TypeError, ValueError) as error:
            assert "cannot store" in str(error)
            assert monitor.best is None
        else:
            monitor.saver.flush()
            assert_trees_equal(FileSaver(f"{directory}/best.npz").load(), tree)


@pytest.mark.parametrize(
    "invalid_leaf",
    [
        object(),
        np.array([None]),
        np.zeros(2, "i4,f4"),
        np.ma.ones(2),
        {(1, 2): 0},
        {"a": 1, "a.npy": 2},
        2**80,
    ],
)
def test_npz_rejects_unsupported_leaf_in_context(invalid_leaf):
    with (
        Monitor(saver=FileSaver("best.npz")) as monitor,
        pytest.raises((TypeError, ValueError), match="cannot store"),
    ):
        monitor.should_stop(1, {"w": invalid_leaf})


def test_npz_flat_dict_opens_with_numpy():
    flat = {"file": np.eye(2), "allow_pickle": 3, "layer/w": np.array([1.5], "f2")}
    Monitor(saver=FileSaver("best.npz")).should_stop(0.5, flat, step=4)
    with np.load("best.npz", allow_pickle=False) as file:
        assert {key: file[key].tolist() for key in file} == {
            key: np.asarray(flat[key]).tolist() for key in flat
        }
    with zipfile.ZipFile("best.npz") as archive:
        assert json.loads(archive.comment).items() >= {"stopwatch_es": 1, "value": 0.5, "step": 4}.items()


@pytest.fixture
def saved():
    observe_values(monitor := Monitor(saver=FileSaver("best.npz")), [1])
    return monitor, Path("best.npz")


@pytest.mark.filterwarnings("ignore")  # the loaders warn about the corruption
def test_flipped_bit_is_detected_in_any_byte(saved):
    monitor, path = saved
    original_bytes = path.read_bytes()
    for offset in range(len(original_bytes)):
        path.write_bytes(
            original_bytes[:offset]
            + bytes([original_bytes[offset] ^ 1 << offset % 8])
            + original_bytes[offset + 1 :]
        )
        with pytest.raises(CheckpointError, match=path.name):
            monitor.load()


def test_flipped_bit_is_detected_in_large_file():
    (monitor := Monitor(saver=FileSaver("best.npz"))).should_stop(1, [np.zeros(200_000) for _ in range(4)])
    original_bytes = Path("best.npz").read_bytes()
    for offset in range(1000, len(original_bytes), 400_000):
        Path("best.npz").write_bytes(original_bytes[:offset] + b"\1" + original_bytes[offset + 1 :])
        with pytest.raises(CheckpointError, match="corrupt"):
            monitor.load()


def test_load_rejects_truncated_unknown_and_newer_files(saved):
    monitor, path = saved
    original_bytes = path.read_bytes()
    np.savez("external.npz", a=1)
    for data in [
        b"",
        b"text",
        original_bytes[:-1],
        original_bytes[: len(original_bytes) // 2],
        original_bytes[50:],
        original_bytes + b" ",
        Path("external.npz").read_bytes(),
    ]:
        path.write_bytes(data)
        with pytest.raises(CheckpointError, match=path.name):
            monitor.load()
    path.write_bytes(original_bytes.replace(b'"stopwatch_es": 1', b'"stopwatch_es": 2'))
    with pytest.raises(CheckpointError, match=f"{path.name} has format version 2, newer"):
        monitor.load()


@pytest.fixture
def version_1_samples():
    """Written by format version 1 after the values 0.5, 0.25, 0.75. Never regenerate these."""
    shutil.copytree(ROOT / "tests/samples/v1", ".", dirs_exist_ok=True)


@pytest.mark.parametrize("state", ["npz-state.json", "top-state.json"])
def test_version_1_npz_samples_open(version_1_samples, state):
    monitor = Monitor(saver=FileSaver("best.npz") if state == "npz-state.json" else TopKSaver("top", 2))
    monitor.load_state_dict(json.loads(Path(state).read_text()))
    assert (monitor.best, monitor.best_step, monitor.counter) == (0.25, 1, 1)
    assert_trees_equal(monitor.load(), {"w": np.array([0.25, 1], "f4"), "rest": (1, [None, np.int8(2)])})


def test_format_read_verifies_every_byte():
    Saver.format.write(tree := {"w": np.arange(3.0), "b": [1]}, file := io.BytesIO())
    rejected_count = 0
    for offset in range(file.tell()):
        (corrupt_bytes := bytearray(file.getvalue()))[offset] ^= 4
        try:
            assert_trees_equal(Saver.format.read(io.BytesIO(corrupt_bytes)), tree)
        except CheckpointError:
            rejected_count += 1
    assert rejected_count >= file.tell() - 2  # a comment may claim to be longer than it is


def test_npz_round_trips_data_with_zip_signatures():
    tree = [np.frombuffer(start + bytes(99), np.uint8) for start in (b"PK\3\4", b"", b"PK\1\2", b"PK\5\6")]
    Monitor(saver=FileSaver("best.npz")).should_stop(1, tree)
    assert_trees_equal(FileSaver("best.npz").load(), tree)


@pytest.mark.parametrize("added", [b"\0\0 more", b"\2\0{}", b" "])
def test_inserted_bytes_are_detected_at_any_offset(added):
    Monitor(saver=FileSaver("best.npz")).should_stop(0.5, {"w": np.ones(2)})
    data = Path("best.npz").read_bytes()
    for offset in range(len(data) + 1):
        Path("best.npz").write_bytes(data[:offset] + added + data[offset:])
        with pytest.raises(CheckpointError):
            describe("best.npz")


def test_sidecar_nested_too_deeply_is_corrupt():
    Path("best.pkl").write_text("x")
    Path("best.pkl.stopwatch.json").write_text("[" * 500_000)
    with pytest.raises(CheckpointError, match="corrupt"):
        describe("best.pkl")


@pytest.mark.parametrize(
    "write",
    [
        lambda file: np.savez(file, bias=1),
        lambda file: np.save(file, 1),
        lambda file: Saver.format.write({"bias": 1}, file),
    ],
    ids=["zip", "not-zip", "Format.write"],
)
def test_valid_file_without_metadata_is_not_called_corrupt(write):
    with open("best.npz", "wb") as file:
        write(file)
    with pytest.raises(CheckpointError, match=r"has no stopwatch_es metadata.*numpy\.load") as raised:
        FileSaver("best.npz").load()
    assert not any(word in str(raised.value) for word in ("corrupt", "damaged", "truncated"))


@pytest.mark.parametrize("kept_bytes", [0, 2, 100, -5])
def test_truncated_file_is_called_truncated(kept_bytes):
    Monitor(saver=FileSaver("best.npz")).should_stop(1, {"bias": 1})
    Path("best.npz").write_bytes(Path("best.npz").read_bytes()[:kept_bytes])
    with pytest.raises(CheckpointError, match="is truncated"):
        describe("best.npz")
