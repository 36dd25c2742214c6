"""Tables give the same samples however they were saved, or a message that names the cause."""

import json
import tracemalloc

import numpy as np
import pytest

from ptq.data import load_samples
from ptq.errors import DataError
from tests.builder import Net
from tests.data.models import classifying, loaded, stack, taking, tensor

X = [[0.5, -1.25, 3], [1500.5, 0, 2], [-0.125, 7, 9.5], [4, 5.5, 6]]
Y = (2, 0, 1, 2)
MODEL = classifying(3, x=tensor(1, 3))
ROWS = [",".join(map(str, row)) for row in X]
PLAIN = "\n".join(ROWS)


def lines(header, pattern):
    """A table in which `pattern` spells each row, from its values x, label y and index i."""
    rows = (pattern.format(x=x, y=Y[i], i=i, v=X[i]) for i, x in enumerate(ROWS))
    return "\n".join([header, *rows])


def written(folder, text, name="data.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


UNLABELLED = {
    "plain": PLAIN,
    "header": lines("a,b,c", "{x}"),
    "title, groups and units": lines("Run 7,,\n\n# On 2024-01-01\nAll,,\na,b,c\nm,s,-", "{x}"),
    "code page": lines("°C,b,c", "{x}").encode("cp1252"),
    "index": lines(",a,b,c", "{i},{x}"),
    "pandas without names": lines("0,1,2", "{x}"),
    "pandas with its index": lines(",0,1,2", "{i},{x}"),
    "R": lines('"a","b","c"', '"{i}",{x}'),
    "index without a header": lines("", "{i},{x}"),
    "time and remarks": lines("Timestamp,a,b,c,Remarks", '2024-01-0{i},{x},"fine, yes"'),
    "savetxt": lines("# a b c", "{x}").replace(",", " "),
    "empty rows and cells": lines("a,b,c,", "{x},\r\n,,,\r\n  "),
    "old Mac": PLAIN.replace("\n", "\r"),
    "quoted decimal commas": "\n".join(
        ",".join(f'"{v}"'.replace(".", ",") for v in row) for row in X
    ),
    "numbered columns, reversed": lines("f2,f1,f0", "{v[2]},{v[1]},{v[0]}"),
    "lags": lines("lag3,lag2,lag1", "{x}"),
    "axes": lines("t,x,y,z", "{i},{x}"),
}
LABELLED = {
    "last": lines("a,b,c,label", "{x},{y}"),
    "first": lines(" Class , a, b, c", "{y}.0, {x}"),
    "y": lines("a\tb\tc\ty", "{x},{y}").replace(",", "\t"),
    "German": "\ufeff" + lines("a,b,c,Label", "{x},{y}").replace(",", ";").replace(".", ","),
    "numbers as names": lines("400,410,420,target", "{x},{y}"),
    "any name": lines("id,a,b,c,activity", "{i},{x},{y}"),
    "arrays in cells": lines(",features,label", '{i},"{v}",{y}'),
    "no header": lines("", "{x},{y}"),
    "no header, first": lines("", "{y},{x}"),
    "no header, with an index": lines("", "{i},{x},{y}"),
}


@pytest.mark.parametrize("form", UNLABELLED | LABELLED)
def test_forms_of_csv(form, tmp_path):
    samples = load_samples(written(tmp_path, (UNLABELLED | LABELLED)[form]), MODEL)
    assert stack(samples).tolist() == X
    assert samples.origin.labels == (Y if form in LABELLED else ())


@pytest.mark.parametrize(
    ("record", "labels"),
    [
        (lambda x, y: x, ()),
        (lambda x, y: [x, y], Y),
        (lambda x, y: {"x": [x], "label": y}, Y),
        (lambda x, y: {"id": "a", "weight": 1, "features": x, "Label": str(y)}, Y),
        (lambda x, y: dict(zip("abc", x, strict=True)) | {"y": y}, Y),
    ],
)
def test_forms_of_json(record, labels, tmp_path):
    records = list(map(record, X, Y))
    one_a_line = "\n\n".join(map(json.dumps, records))
    for name, text in {"a.jsonl": one_a_line, "b.JSON": one_a_line, "c.json": str(records)}.items():
        samples = load_samples(written(tmp_path, text.replace("'", '"'), name), MODEL)
        assert (stack(samples).tolist(), samples.origin.labels) == (X, labels)


def test_an_index_is_no_input_without_a_name(tmp_path):
    samples = load_samples(written(tmp_path, ",0\n0,0.5\n1,1.5"), taking(x=tensor(1, 1)))
    assert stack(samples).tolist() == [[0.5], [1.5]]


def test_an_empty_cell_is_missing_for_a_model_that_handles_that(tmp_path):
    net = Net()
    x = net.input(1, 3)
    is_nan = net.op("NOT_EQUAL", [x, x], dtype="bool")
    model = net.model(y=net.dense(net.op("SELECT_V2", [is_nan, net.const(0), x], (1, 3))))
    samples = load_samples(written(tmp_path, "a,b,c\n1,,\n2,n/a,\n3,4,"), model)
    np.testing.assert_array_equal(
        stack(samples), np.float32([[1, None, None], [2, None, None], [3, 4, None]])
    )


def test_a_column_of_names_is_taken_for_labels_and_said_to_be(tmp_path, caplog):
    path = written(tmp_path, lines("a,b,c,species,note", "{x},kind {y},ok"))
    assert load_samples(path, MODEL).origin.labels == tuple(f"kind {y}" for y in Y)
    assert "'species' is taken to hold the labels" in caplog.text
    assert "no inputs: column 'note'" in caplog.text


def test_columns_feed_the_inputs_of_their_names(tmp_path):
    model = taking(time=tensor(1, 1), flags=tensor(1, 2, form="bool"))
    [first] = loaded(written(tmp_path, "flags_1,Time,other,flags_0\nTRUE,5,7,false"), model)
    assert (first["time"].tolist(), first["flags"].tolist()) == ([[5]], [[False, True]])
    with pytest.raises(DataError, match="lacks columns for the inputs 'time', 'flags'"):
        loaded(written(tmp_path, PLAIN), model)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no samples"),
        ("a,b,c", "holds no samples"),
        (PLAIN.replace("0.5,-1.25", "about 1,?"), "line 1 .* 'about 1' in column 1"),
        (lines("a,b,c", "{x}").replace(",7,", ",,"), "line 4 .* nothing in column 'b'"),
        (PLAIN.replace("0.5,-1.25,3", "n/a,n/a,n/a"), "line 1 .* 'n/a'"),
        (lines("a,b,c", "{x}").replace("-1.25,3", ","), "line 2 .* nothing in column 'b'"),
        (PLAIN + "\n#DIV/0!,1,2", "line 5 .* '#DIV/0!'"),
        (PLAIN + "\n1,2,nan", "line 5 .* holds NaN"),
        (PLAIN + "\n1,2,3,4", "line 5 .* has 4 cells"),
        (lines("id,a,b,c", "{i},{x}") + "\nTotal,1,2,3", "line 6 .* holds totals"),
        (lines("a,b,c,note", '{x},"5 inch'), "is not CSV .* quotes"),
        (lines("a,b,c,price", "{x},{v[0]}"), "4 columns of numbers, .* give 3 columns"),
        (
            lines("a,b,c", "{v[0]} kg,1,2"),
            "2 columns of numbers besides column 'a' .as in '0.5 kg'",
        ),
        (lines("", "{y},{v[0]},{v[1]},{y}"), "4 columns of numbers"),
        ("0\n0.5\n1.5", "may be a header as well as a sample"),
        ("0,1,2\n3,4,5", "may be a header as well as a sample"),
        ("1.234;5;6\n12.500;7;8", "1.234, whose mark may stand"),
        ("1.234,5;0,5;6", "'1.234,5' .* between thousands"),
        (PLAIN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_tables(text, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        load_samples(written(tmp_path, text), MODEL)


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        ("[1, 2, 3]\n[1, 2,", "a.jsonl", "line 2 .* is not JSON"),
        ('{"x": [1, 2, 3]}\n{"z": 1}', "a.jsonl", "line 2 .* nothing in column 'x'"),
        ('{"x": [1, 2, 3]}\n[1, 2, 3]', "a.jsonl", "line 2 .* is no object"),
        ("Some words.", "a.txt", "give --tokenizer"),
        ("PK", "a.xlsx", "save .* as CSV"),
    ],
)
def test_other_bad_files(text, name, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        load_samples(written(tmp_path, text, name), MODEL)


@pytest.mark.slow
def test_a_table_is_never_in_memory_whole(tmp_path):
    values = np.add.outer(np.arange(600), np.arange(500)) + 0.123456789012
    np.savetxt(path := tmp_path / "data.csv", values, delimiter=",")
    tracemalloc.start()
    samples = load_samples(path, taking(x=tensor(1, 500)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 2
    np.testing.assert_array_equal(stack(samples), values.astype(np.float32))
