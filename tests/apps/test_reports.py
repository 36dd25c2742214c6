import numpy as np
import pytest

from ptq import Quantizer
from ptq.evaluation.gate import Gate
from ptq.evaluation.kinds import OutputKinds
from ptq.evaluation.tallies import EntryTally
from ptq.graph import Options
from tests.apps.models import selecting, ssd
from tests.builder import Net

CORNERS = np.arange(10)[:, None] / 10 + [0, 0, 0.08, 0.08]
ROWS = np.column_stack([CORNERS, 80 + np.arange(10), np.linspace(0.95, 0.32, 10)])
"""Ten detections: a box, a class and a score."""


def judged(want, got):
    """The figures by output, and the losses. Beyond the count, the outputs hold anything."""

    def outputs(rows):
        table = np.vstack([rows, np.full((10 - len(rows), 6), np.nan)])[None]
        columns = table[..., :4], table[..., 4], table[..., 5], np.array([len(rows)], float)
        return dict(zip(ends, columns, strict=True))

    net, ends = ssd()
    model = net.model(**ends)
    tally = EntryTally(None, OutputKinds.of(model, model.entries[0]))
    tally.add(0, outputs(want), outputs(got))
    errors = {name: each.error() for name, each in tally.outputs.items()}
    return errors, [each.loss for each in Gate().findings([*errors.values()]) if each.margin_db < 0]


def least_snr(errors):
    return min(error.least_snr_db for error in errors.values())


@pytest.mark.parametrize("rows", [ROWS, ROWS[:3], ROWS[:0]])
def test_another_order_is_no_error(rows):
    errors, losses = judged(rows, rows[::-1])
    assert (least_snr(errors), losses) == (200, [])
    assert errors["boxes"].top1_agreement is None


def test_a_detection_at_the_cut_off_costs_little():
    errors, losses = judged(ROWS, ROWS[:9])
    assert least_snr(errors) > 35 and not losses
    assert errors["boxes"].matched_detections == pytest.approx(100 * 18 / 19)
    assert errors["count"].equal_values == 0


@pytest.mark.parametrize(
    ("want", "got"),
    [
        (ROWS[:3], ROWS[1:3]),
        (ROWS[1:3], ROWS[:3]),
        (ROWS, ROWS[:0]),
        (ROWS, ROWS - [0, 0, 0, 0, 0.3, 0]),
        (ROWS, ROWS + np.array([0.05, 0, 0.05, 0, 0, 0])),
    ],
    ids=["best is lost", "best is made up", "all are lost", "classes truncate", "boxes are off"],
)
def test_real_faults_show(want, got):
    assert least_snr(judged(want, got)[0]) < 10


def test_another_class_spoils_only_the_classes():
    errors, _ = judged(ROWS, ROWS - np.outer(np.arange(10) == 0, [0, 0, 0, 0, 1, 0]))
    assert errors.pop("classes").snr_db < 15
    assert least_snr(errors) == 200


def test_few_matches_fail_the_check():
    errors, losses = judged(ROWS, ROWS[:2])
    assert errors["boxes"].matched_detections == pytest.approx(100 / 3)
    assert any("'boxes'" in loss for loss in losses)


@pytest.mark.parametrize("kind", ["TOPK_V2", "NON_MAX_SUPPRESSION_V5"])
def test_lists_are_found_behind_other_operators(kind):
    net, ends = selecting(kind)
    model = net.model(**ends)
    (found,) = OutputKinds.of(model, model.entries[0]).lists
    assert (found.axes, found.boxes) == ({"rows": 0}, ("rows", 0))


def test_the_check_matches_detections():
    net, ends = ssd(count=8)
    recipe = {"extends": "int8-static", "min_snr": None}
    report = Quantizer(net.bytes(**ends)).quantize(recipe, net.data, jobs=1).report
    boxes = next(error for error in report.error if error.name == "boxes")
    assert boxes.snr_db > 30 and 80 < boxes.matched_detections < 100
    assert "detections matched" in str(report) and "top-1" not in str(report)


def test_a_search_finds_no_noise_in_another_order():
    net, ends = selecting("TOPK_V2")
    model = net.model(**ends)
    tally = EntryTally(None, OutputKinds.of(model, model.entries[0]))
    tally.add(7, {"rows": ROWS}, {"rows": ROWS[::-1]})
    assert tally.outputs["rows"].noises == {7: 0}


def test_only_class_scores_are_ranked():
    def kinds(**outputs):
        model = net.model(**outputs)
        return list(OutputKinds.of(model, model.entries[0]).kinds.values())

    net = Net()
    x = net.input(1, 8)
    wide, rows = net.dense(x, 63), net.reshape(net.dense(x, 12), 1, 3, 4)
    both = net.op("CONCATENATION", [x, wide], (1, 71), Options("ConcatenationOptions", axis=1))
    assert kinds(y=wide) == kinds(y=net.softmax(rows)) == ["scores"]
    assert kinds(handLandmarks=wide) == kinds(y=rows) == kinds(y=both) == ["values"]
    assert kinds(a=wide, b=net.softmax(x), class_logits=rows) == ["values", "scores", "scores"]
