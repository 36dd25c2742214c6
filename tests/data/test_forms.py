"""Every form of data gives the same samples."""

import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from ptq.data import ImageFolder, arrays, data_files, load_samples, names_code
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
    "flat rows": lambda _: X.reshape(12, 6),
    "with an axis of size 1": lambda _: X[..., None],
    "nested lists": lambda _: X.reshape(12, 6).tolist(),
    "folder of batches": lambda d: [np.save(d / f"{i}", X[i : i + 4]) for i in (0, 4, 8)] and d,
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


Y = np.arange(12) % 3
PARTS = slice(0, 5), slice(5, 11), slice(11, 12)
LABELLED = {
    "torch": lambda _: [[Foreign(X[at]), Foreign(Y[at])] for at in PARTS],
    "tf.data": lambda _: iter([({"x": X[at]}, Y[at]) for at in PARTS]),
    "with weights": lambda _: [(X[at], np.eye(3)[Y[at]], np.ones(12)[at]) for at in PARTS],
    "hugging face": lambda _: [{"pixel_values": X[at], "labels": Y[at]} for at in PARTS],
    "single pairs": lambda _: zip(X, Y.tolist(), strict=True),
    "pair of arrays": lambda _: (X, Y[:, None]),
    "list of both": lambda _: [X, Y],
    "pair of lists": lambda _: (X.tolist(), Y.tolist()),
    "pair with a dict": lambda _: ({"x": X}, Y),
    "npz": lambda d: npz(d / "x.npz", x_test=X, y_test=Y.astype(float)),
    "folder of npz": lambda d: folder_of(d, lambda p, i: np.savez(p, x=X[i], label=Y[i])),
}


@pytest.mark.parametrize("batch", [1, -1])
@pytest.mark.parametrize("form", LABELLED)
def test_a_batch_counts_as_its_samples_and_brings_its_labels(form, batch, tmp_path):
    samples = load_samples(LABELLED[form](tmp_path), taking(x=tensor(batch, 2, 3)))
    assert_holds(samples, x=X)
    assert samples.origin.labels == tuple(Y)


def test_labels_follow_several_inputs():
    for data in ([(X, IDS, Y)], [((X, IDS), Y)], ((X, IDS), Y)):
        assert_holds(samples := load_samples(data, TWO), x=X, ids=IDS)
        assert samples.origin.labels == tuple(Y)


def test_what_only_resembles_labels_is_none():
    assert len(load_samples((X[:6], X[6:]), ONE)) == 12
    assert len(load_samples([X[:2], X[2]], ONE)) == 3
    for targets in (X, Y + np.linspace(0, 1, 12)):
        assert_holds(samples := load_samples([(X, targets)], ONE), x=X)
        assert not samples.origin.labels
    assert not load_samples({"x": X, "y": Y}, taking(x=tensor(2, 3), y=tensor())).origin.labels


def test_a_dynamic_axis_that_no_output_has_is_no_batch():
    model = taking(x=tensor(-1, 3))
    model.signatures[0].outputs["pooled"] = tensor(1, 3)
    assert [each["x"].shape for each in loaded(list(X), model)] == [(2, 3)] * 12
    assert len(loaded([(X[:, 0], Y)], model)) == 12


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
