"""Bad data is refused with its cause, and nothing is lost silently."""

import io
import itertools
import zipfile

import numpy as np
import pytest

from ptq.data import batches, load_samples
from ptq.errors import DataError
from ptq.graph import DType, Form
from tests.data.models import loaded, taking, tensor

ONE, TWO = taking(x=tensor(1, 3)), taking(x=tensor(1, 3), y=tensor(1, 3))
X = np.ones((4, 3), np.float32)


def saved(save, *values, **named):
    save(file := io.BytesIO(), *values, **named)
    return file.getvalue()


def zipped(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("x.npy", content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "model", "cause"),
    [
        (X[:0], ONE, "holds no samples; give"),
        (iter([]), ONE, "no samples .*used up"),
        ([X[0], X[0] * np.nan], ONE, "input 'x' of sample 1 holds NaN"),
        ({"x": X, "y": X * [[1], [1], [-np.inf], [1]]}, TWO, "'y' of sample 2 .* infinity"),
        (np.ones((4, 5)), ONE, r"shape \[5\] where the input 'x' takes \[1, 3\]"),
        (np.ones((4, 2, 3)), ONE, r"shape \[2, 3\] where"),
        ([np.ones((2, 5))], ONE, r"shape \[2, 5\] where"),
        ([np.ones(3)], taking(x=tensor(1, 1)), r"shape \[3\] where"),
        (np.ones((4, 3, 2)), taking(x=tensor(1, 2, 3, 1)), r"shape \[3, 2\] where"),
        ([np.ones(2)], taking(x=tensor(-1, 3)), r"takes \[any, 3\]"),
        ({"x": X, "why": X}, TWO, "lacks the input 'y', and has the keys 'x', 'why'"),
        ({"a": X, "b": X}, ONE, "lacks the input 'x'"),
        ([{}], ONE, "sample 0 lacks the input 'x', and has no keys"),
        ({"x": X, "y": X[:3]}, TWO, r"unequal .*4 of 'x', 3 of 'y'"),
        ({"x": 1.0}, ONE, "single value"),
        (X, TWO, "holds 1 array, but the model takes 2 inputs; give 'x', 'y'"),
        ([(X[0],) * 4], ONE, "holds 4 arrays, but the model takes 1 input"),
        ([("server", {"x": X[0]})], ONE, "signature 'server'.*did you mean 'serve'"),
        ([[[1, [2], 3]]], ONE, "is not an array"),
        (X.astype(str), ONE, "has the type <U"),
        (X * 1j, ONE, "has the type complex"),
        (7, ONE, "is of type int"),
        (lambda: None, ONE, "is of type NoneType"),
    ],
)
def test_bad_samples(data, model, cause):
    with pytest.raises(DataError, match=cause):
        load_samples(data, model)


@pytest.mark.parametrize(
    ("value", "dtype", "cause"),
    [
        (0.5, "int32", "whole numbers"),
        (2**31, "int32", "from -2147483648 to 2147483647"),
        (2.0**63, "int64", "holds 9223372036854775808"),
        (-1, "uint8", "from 0 to 255"),
        (2, "bool", "from 0 to 1"),
        (1e39, "float32", "beyond float32"),
        (1e5, "float16", "beyond float16"),
        (1, "string", "give string values"),
        (1, "resource", "cannot be fed"),
    ],
)
def test_values_that_the_type_cannot_hold(value, dtype, cause):
    with pytest.raises(DataError, match=cause):
        load_samples([value], taking(x=tensor(form=dtype)))


@pytest.mark.parametrize(
    ("value", "dtype", "want"),
    [
        (np.uint8(255), "float32", np.float32(255)),
        (np.float16(0.5), "float32", np.float32(0.5)),
        (0.5, "float16", np.float32(0.5)),
        (-3.0, "int8", np.int8(-3)),
        (2**63 - 1, "int64", np.int64(2**63 - 1)),
        (1.0, "bool", np.True_),
        (True, "int32", np.int32(1)),
        ("é", "string", np.bytes_("é".encode())),
    ],
)
def test_values_that_it_can(value, dtype, want):
    ((found,),) = map(dict.values, loaded([value], taking(x=tensor(form=dtype))))
    assert (found, found.dtype) == (want, want.dtype)


def test_integers_are_real_values_for_a_quantized_input():
    pixels = np.uint8([[0, 255]])
    (inputs,) = loaded(pixels, taking(x=tensor(2, form=Form.per_tensor(DType.UINT8, 0.9, 5))))
    assert (inputs["x"].tolist(), inputs["x"].dtype) == ([0, 255], np.float32)
    with pytest.raises(DataError, match=r"real values from -1 to 0.99.*\(stored - 128\)"):
        loaded(pixels, taking(x=tensor(2, form=Form.per_tensor(DType.UINT8, 1 / 128, 128))))


NPY, NPZ = saved(np.save, X), saved(np.savez, x=X)
BOASTING = NPY.replace(b"(4, 3), }      ", b"(4000000, 3), }")
BAD_FILES = {
    "empty": (b"", "is empty"),
    "text": (b"1,2,3\n", "not a numpy file"),
    "short npy": (NPY[:-1], "claims 48 bytes, and 47 follow"),
    "short header": (NPY[:20], "truncated or damaged"),
    "short npz": (NPZ[:-30], "truncated or damaged"),
    "boasting npy": (BOASTING, "claims 48,000,000 bytes"),
    "boasting npz": (zipped(BOASTING), "claims 48,000,000 bytes"),
    "negative shape": (NPY.replace(b"(4, 3)", b"(-4,3)"), "its shape is"),
    "changed values": (NPZ.replace(X.tobytes(), (2 * X).tobytes()), "CRC"),
    "other archive": (zipped(b"some text, and no array"), "truncated or damaged"),
    "pickle": (saved(np.save, np.array([{}])), "pickled objects"),
    "pickle in npz": (saved(np.savez, x=np.array([{}])), "pickled objects"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files(name, tmp_path):
    content, cause = BAD_FILES[name]
    (tmp_path / "data.npz").write_bytes(content)
    for data in (tmp_path / "data.npz", tmp_path):
        model = ONE if data != tmp_path else taking(x=tensor(4, 3))
        with pytest.raises(DataError, match=rf"data\.npz .*{cause}"):
            load_samples(data, model)


@pytest.mark.parametrize("content", [NPY, saved(np.savez_compressed, x=X)], ids=["npy", "npz"])
def test_random_damage_gives_samples_or_a_data_error(content, tmp_path):
    rng, refused = np.random.default_rng(0), 0
    for place in range(len(content)):
        (path := tmp_path / "x").write_bytes(content[:place] + rng.bytes(1) + content[place + 1 :])
        try:
            load_samples(path, ONE)
        except DataError:
            refused += 1
    assert refused > len(content) / 3


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent.npz", "cannot read .*absent.npz"),
        ("x" * 300, "cannot read"),
        ("", "holds no samples"),
        ("feed.py", "name its function"),
        ("feed.py:samples", "no such file"),
    ],
    ids=["absent", "too long", "empty folder", "no function", "no script"],
)
def test_bad_paths(name, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        load_samples(f"{tmp_path}/{name}", ONE)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("def sample(): pass", "no function 'samples'; did you mean 'sample'"),
        ("def samples():\n  yield [[1, 2, 3]]\n  1 / 0", "line 3, raised ZeroDivisionError"),
        ("import json\njson.loads('')", "line 2, raised JSONDecodeError"),
        ("raise ValueError('two\\nlines')", "line 1, raised ValueError: two lines"),
        ("import sys\nsys.exit(0)", "line 2, raised SystemExit"),
        ("def samples(:", "SyntaxError.*line 1"),
        ("def samples(count): pass", "feed.py:samples raised TypeError.*count"),
        ("def samples(): yield [[1]]", "^sample 0 has the shape"),
    ],
)
def test_bad_scripts(code, cause, tmp_path):
    (tmp_path / "feed.py").write_text(code)
    with pytest.raises(DataError, match=cause):
        load_samples(f"{tmp_path}/feed.py:samples", ONE)


@pytest.mark.parametrize("limit", ["MAX_GENERATED_SAMPLES", "MAX_GENERATED_BYTES"])
def test_an_endless_generator_is_refused(limit, monkeypatch):
    monkeypatch.setattr(batches, limit, 100)
    with pytest.raises(DataError, match="does not end"):
        load_samples(itertools.cycle(X), ONE)
    assert len(load_samples([X[0]] * 200, ONE)) == 200
