"""Labels in every form give the same classes, and those that cannot be the model's are refused."""

import json

import numpy as np
import pytest

import ptq
from ptq.data import load_labels, load_samples, own_labels
from ptq.errors import DataError
from ptq.formats import read_model
from tests.apps.models import described, metadata
from tests.builder import Net
from tests.data.models import classifying, tensor
from tests.evaluation.pairs import command

Y = [2, 0, 1, 2, 0, 1]
NAMES = [["cat", "dog", "golden fish"][y] for y in Y]
MODEL = classifying(3, x=tensor(1, 3))
SAMPLES = load_samples(np.ones((6, 3)), MODEL)


def lines(header, pattern):
    rows = (pattern.format(i=i, y=y, name=NAMES[i]) for i, y in enumerate(Y))
    return "\n".join([header, *rows])


def in_folders(folder, names, rows=None):
    """Saves a sample for each name, which may hold a folder."""
    for i, name in enumerate(names):
        (path := folder / name.format(i=i)).parent.mkdir(exist_ok=True, parents=True)
        np.save(path, np.ones(3) if rows is None else rows[i])
    return folder


@pytest.mark.parametrize(
    "labels", [Y, np.float32(Y)[:, None], np.eye(3)[Y], np.eye(3)[Y] * 0.7 + 0.1, NAMES]
)
def test_forms_of_arrays(labels, tmp_path):
    np.save(tmp_path / "y.npy", labels)
    np.savez(tmp_path / "xy.npz", x=np.ones(6), y=labels)
    for source in (labels, tmp_path / "y.npy", tmp_path / "xy.npz"):
        assert load_labels(source, SAMPLES, MODEL).values.tolist() == Y


FILES = {
    "numbers.txt": lines("", "{y}"),
    "savetxt.txt": lines("# classes", "{y:e}"),
    "row.txt": " ".join(map(str, Y)),
    "names.txt": lines("", "{name}").replace("dog", " DOG", 1),
    "title.csv": lines("My report\n\nspecies", "{name}"),
    "named.csv": lines("A title;;\nID;Label;Remarks", "{i};{y},0;fine"),
    "pandas.csv": lines(",0", "{i},{y}"),
    "indexed.csv": lines("", "{i},{name}"),
    "one_hot.csv": "\n".join(",".join(map(str, row)) for row in np.eye(3, dtype=int)[Y]),
    "series.csv": lines("0", "{y}"),
    "dummies.csv": "\n".join(
        [",a,b,c", *(f"{i},{y == 0},{y == 1},{y == 2}" for i, y in enumerate(Y))]
    ),
    "records.jsonl": lines("", '{{"id": {i}, "label": "{name}"}}'),
    "list.json": json.dumps(Y),
}


@pytest.mark.parametrize("name", FILES)
def test_forms_of_files(name, tmp_path):
    (tmp_path / name).write_text(FILES[name])
    assert load_labels(tmp_path / name, SAMPLES, MODEL).values.tolist() == Y


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (Y[:3], "3 labels for 6 samples"),
        ([0, *Y], "7 labels for 6 samples"),
        ([0.5, *Y[1:]], "hold 0.5 for sample 0; give each class as a whole number"),
        ([np.nan, *Y[1:]], "hold nan"),
        ([-1, *Y[1:]], "from 0"),
        (["n/a", *Y[1:]], "'n/a' among numbers"),
        (["cat", "dog"] * 3, "name 2 classes .* no output has that many"),
        ("absent.npy", "cannot read"),
    ],
)
def test_bad_labels(labels, cause):
    with pytest.raises(DataError, match=cause):
        load_labels(labels, SAMPLES, MODEL)


@pytest.mark.parametrize("pattern", ["train/{name}/{{i}}", "{y}/{{i}}", "{name}.{{i}}.x"])
def test_folders_and_files_are_named_for_classes(pattern, tmp_path):
    in_folders(tmp_path, lines("", pattern).split("\n")[1:])
    assert own_labels(load_samples(tmp_path, MODEL), MODEL).values.tolist() == sorted(Y)


def test_a_list_of_classes_or_the_models_own_gives_their_order(tmp_path):
    samples = load_samples(in_folders(tmp_path, ["Dog/{i}", "Dog/{i}", "cat/{i}"]), MODEL)
    assert load_labels(["cat", "bird", "ant", "dog"], samples, MODEL).values.tolist() == [3, 3, 0]
    net = Net()
    model = read_model(described(net.model(y=net.dense(net.input(1, 3), 2)), metadata(0, 1)))
    assert own_labels(samples, model).values.tolist() == [1, 1, 0]


def test_a_table_finds_its_samples_by_their_files(tmp_path):
    samples = load_samples(in_folders(tmp_path, ["s{i}"] * 6), MODEL)
    rows = lines("image,label", "data/s{i}.npy,{y}").split("\n")
    (path := tmp_path / "labels.csv").write_text("\n".join(rows[:1] + rows[:0:-1]))
    assert load_labels(path, samples, MODEL).values.tolist() == Y
    path.write_text("\n".join(rows[:-1]))
    with pytest.raises(DataError, match=r"no row for s5\.npy"):
        load_labels(path, samples, MODEL)


@pytest.fixture(scope="module")
def task():
    """A classifier, its samples, and labels on which it is right for three of four."""
    net = Net(count=64)
    model = net.bytes(y=net.softmax(net.dense(net.input(1, 16), 4, bias=False)))
    labels = ptq.run(model, net.data)["y"].argmax(-1).ravel()
    labels[::4] = (labels[::4] + 1) % 4
    return model, net.data["x"], labels


@pytest.mark.slow
def test_labels_at_chance_are_refused(task):
    model, x, y = task
    assert ptq.validate(model, model, (x, y)).accuracy.original == 75
    for data, labels in ((x, y[::-1]), ((x, y[::-1]), None)):
        with pytest.raises(DataError, match=r"at chance .* out of order"):
            ptq.Quantizer(model).quantize("int8-dynamic", data, labels=labels)
    assert ptq.validate(model, model, (x, y[::-1]), trust_data=True).accuracy is None


@pytest.mark.slow
def test_what_may_be_no_classes_is_left_out_and_not_refused(task, tmp_path, caplog):
    model, x, y = task
    assert ptq.validate(model, model, (x, 0 * y)).accuracy is None
    swapped = in_folders(
        tmp_path, [f"{'abdc'[each]}/{{i}}" for each in y[1::4]] * 2, [*x[1::4]] * 2
    )
    assert ptq.validate(model, model, swapped).accuracy is None
    assert "never right on the labels 'c', 'd'" in caplog.text


@pytest.mark.slow
def test_a_table_with_labels_serves_a_goal_for_accuracy(task, tmp_path):
    model, x, y = task
    (tmp_path / "m.tflite").write_bytes(model)
    np.savetxt(table := tmp_path / "rows.csv", np.c_[x[:, 0], y], delimiter=",")
    done = command("tune", tmp_path / "m.tflite", "--data", table, "--max-drop", 5)
    assert f"Data       64 samples from {table}" in done.stdout and ", drop " in done.stdout
