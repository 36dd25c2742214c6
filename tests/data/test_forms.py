"""Every form of data gives the same samples."""

import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from ptq.data import ImageFolder, arrays, data_files, load_labels, load_samples, names_code
from ptq.errors import DataError
from ptq.graph import Model, Subgraph
from ptq.progress import listening
from tests.data.models import loaded, taking, tensor, with_signatures

X = np.random.default_rng(0).standard_normal((12, 2, 3)).astype(np.float32)
IDS = np.arange(48, dtype=np.int32).reshape(12, 4)
ONE = taking(x=tensor(1, 2, 3, name="serve_x:0"))
TWO = taking(
    x=tensor(1, 2, 3, name="serve_x:0"), ids=tensor(1, 4, form="int32", name="serve_ids:0")
)


class Foreign:
    """Like a tensor of another framework."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


def npy(path, values):
    np.save(path, values)
    return path


def npz(path, save=np.savez, **values):
    save(path, **values)
    return path


def folder_of(folder, write):
    for i in range(len(X)):
        write(folder / f"sample{i}", i)
    (folder / ".sample0.npy").write_text("hidden")
    (folder / "notes.txt").write_text("no sample")
    return folder


def reusing_one_array():
    reused = np.empty((1, 2, 3), np.float32)
    for reused[0] in X:
        yield [reused]


def script(folder):
    (folder / "neighbour.py").write_text(f"VALUES = {X.tolist()}")
    (folder / "feed.py").write_text(
        "from neighbour import VALUES\ndef samples():\n    for x in VALUES:\n        yield [x]"
    )
    return f"{folder / 'feed.py'}:samples"


FORMS_OF_ONE = {
    "array": lambda _: X,
    "array with batch axis": lambda _: X[:, None],
    "float64": lambda _: X.astype(np.float64),
    "strided": lambda _: X.repeat(2, -1)[..., ::2],
    "foreign": lambda _: Foreign(X),
    "dict with any key": lambda _: {"images": X},
    "list": lambda _: list(X),
    "one-shot generator": lambda _: reusing_one_array(),
    "generator function": lambda _: reusing_one_array,
    "function that returns an array": lambda _: lambda: X,
    "foreign samples": lambda _: ([Foreign(x[None])] for x in X),
    "batches": lambda _: ([X[i : i + 5]] for i in (0, 5, 10)),
    "npy": lambda d: npy(d / "x.npy", X),
    "npy by name": lambda d: str(npy(d / "x.npy", X[:, None])),
    "big-endian": lambda d: npy(d / "x.npy", X.astype(">f4")),
    "fortran": lambda d: npy(d / "x.npy", np.asfortranarray(X)),
    "npz with any key": lambda d: npz(d / "x.npz", arr_0=X),
    "npz with extra keys": lambda d: npz(d / "x.npz", x=X, y=np.arange(3), z=np.array([{}])),
    "folder of npy": lambda d: folder_of(d, lambda p, i: np.save(p, np.asfortranarray(X[i]))),
    "script": script,
}
FORMS_OF_TWO = {
    "dict": lambda _: {"ids": IDS.astype(np.int64), "x": X},
    "lists": lambda _: ([x, ids] for x, ids in zip(X, IDS, strict=True)),
    "tuples": lambda _: zip(X, IDS, strict=True),
    "batches": lambda _: [{"x": X[:1], "ids": IDS[:1]}, {"x": X[1:], "ids": IDS[1:]}],
    "tensor names": lambda _: [{"serve_ids:0": IDS[i], "serve_x:0": X[i]} for i in range(12)],
    "pairs": lambda _: [("serve", {"ids": IDS[i], "x": X[i]}) for i in range(12)],
    "npz": lambda d: npz(d / "x.npz", x=X, ids=IDS.astype(">f8")),
    "compressed fortran": lambda d: npz(
        d / "x.npz", np.savez_compressed, x=np.asfortranarray(X), ids=IDS
    ),
    "folder of npz": lambda d: folder_of(d, lambda p, i: np.savez(p, x=X[i], ids=IDS[i], y=i)),
}


def assert_holds(samples, **columns):
    assert [(sample.number, sample.entry) for sample in samples] == [(i, 0) for i in range(12)]
    for number, _, inputs in samples:
        assert list(inputs) == list(columns)
        for name, values in inputs.items():
            want = columns[name][number][None]
            assert (values.dtype.str, values.shape) == (want.dtype.str, want.shape)
            assert values.flags.c_contiguous
            assert values.tobytes() == want.tobytes()


@pytest.mark.parametrize("form", FORMS_OF_ONE)
def test_forms_for_one_input(form, tmp_path):
    assert_holds(load_samples(FORMS_OF_ONE[form](tmp_path), ONE), x=X)


@pytest.mark.parametrize("form", FORMS_OF_TWO)
def test_forms_for_two_inputs(form, tmp_path):
    assert_holds(load_samples(FORMS_OF_TWO[form](tmp_path), TWO), x=X, ids=IDS)


def test_samples_are_returned_as_they_are_and_can_be_pickled():
    samples = load_samples(X, ONE)
    assert load_samples(samples, ONE) is samples
    assert_holds(pickle.loads(pickle.dumps(samples)), x=X)


def test_a_list_follows_the_subgraph_and_not_the_signature():
    model = taking(a=tensor(1), b=tensor(1))
    model.subgraphs[0].inputs.reverse()
    assert loaded([[1, 2]], model) == [{"a": 2, "b": 1}]


def test_inputs_of_the_same_name_are_told_apart():
    model = Model([Subgraph("", [tensor(name="t"), tensor(name="t")], [], [])])
    assert loaded({"t": [1], "t#1": [2]}, model) == [{"t": 1, "t#1": 2}]
    with pytest.raises(DataError, match="lacks the input 't#1'"):
        loaded({"t": [1]}, model)


def test_dynamic_dimensions_take_any_size():
    data = {"x": [np.ones((5, 3)), np.ones((2, 7, 3))]}
    found = loaded(data, taking(x=tensor(-1, -1, 3)))
    assert [inputs["x"].shape for inputs in found] == [(1, 5, 3), (2, 7, 3)]


def test_samples_feed_each_signature_that_they_hold_and_fit():
    model = with_signatures(
        long={"x": tensor(1, 4)},
        short={"x": tensor(1, 1)},
        free={"x": tensor(1, -1)},
        other={"y": tensor(1, 4)},
        reset={},
    )

    def fed(data):
        return [(sample.number, sample.entry) for sample in load_samples(data, model)]

    assert fed([{"x": np.ones(4)}, {"x": np.ones(1)}]) == [(0, 0), (0, 2), (1, 1), (1, 2)]
    assert fed([("free", {"x": np.ones(4)}), ("reset", {})]) == [(0, 2), (1, 4)]
    assert fed({"x": np.ones((1, 9)), "y": np.ones((2, 4))}) == [(0, 2), (0, 3), (1, 3)]


@pytest.mark.slow
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_file_is_never_in_memory_whole(save, order, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "PASS_BYTES", 1 << 21)
    values = np.add.outer(np.arange(500), np.arange(10_000) % 7).astype(np.float32, order=order)
    save(tmp_path / "x", values)
    tracemalloc.start()
    samples = load_samples(next(tmp_path.iterdir()), taking(x=tensor(10_000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 2
    np.testing.assert_array_equal([sample.inputs["x"] for sample in samples], values)


@pytest.mark.parametrize("form", ["npy", "folder of npy", "list"])
def test_progress_reaches_the_total(form, tmp_path):
    steps = []
    with listening(lambda *step: steps.append(step)):
        load_samples(FORMS_OF_ONE[form](tmp_path), ONE)
    assert steps[-1] == ("Reading samples", 12, 12)


def test_what_a_script_prints_goes_to_stderr(tmp_path, capfd):
    (tmp_path / "feed.py").write_text(
        "import os\nprint('a')\ndef samples():\n    os.write(1, b'b')\n    yield 1\n    print('c')"
    )
    search_path = list(sys.path)
    assert len(load_samples(f"{tmp_path}/feed.py:samples", taking(x=tensor()))) == 1
    print("after")
    assert capfd.readouterr() == ("after\n", "a\nbc\n")
    assert sys.path == search_path


def test_only_text_can_name_code(tmp_path):
    text = script(tmp_path)
    assert all(map(names_code, [text, f"{text}/", f"{text}/."]))
    assert not any(map(names_code, ["feed.py", "a:b.npz", r"C:\x.npy", "feed.py:f/x.npz"]))
    with pytest.raises(DataError, match="cannot read"):
        load_samples(Path(text), ONE)


def test_pillow_is_imported_only_for_images():
    code = "import sys, ptq.data; sys.exit('PIL' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_data_names_its_files(tmp_path):
    for name in ("10.npy", "9.npz", "cat.png"):
        (tmp_path / name).touch()
    assert data_files(tmp_path) == [tmp_path / "9.npz", tmp_path / "10.npy"]
    assert data_files(ImageFolder(tmp_path, 0, 1)) == [tmp_path / "cat.png"]
    assert data_files("a/feed.py:samples") == [Path("a/feed.py")]
    assert data_files("x.npz") == [Path("x.npz")]
    assert data_files(X) == data_files(None) == []


def test_labels_come_from_a_file_or_an_array(tmp_path):
    samples, labels = load_samples(X, ONE), list(range(12))
    for source in (labels, npy(tmp_path / "y.npy", np.uint8(labels)[:, None])):
        assert load_labels(source, samples).tolist() == labels
