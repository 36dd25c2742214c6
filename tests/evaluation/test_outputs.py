import numpy as np
import pytest

from ptq.evaluation.gate import Gate
from ptq.evaluation.metrics import MAX_DB
from ptq.evaluation.tallies import OutputTally
from tests.judges import snr


def tallied(wanted, found, task=None):
    tally = OutputTally(None, "y", task=task)
    for number, (want, got) in enumerate(zip(wanted, found, strict=True)):
        tally.add(number, np.asarray(want), np.asarray(got))
    return tally.error(), tally.warnings()


def test_figures_are_over_all_samples():
    rng = np.random.default_rng(0)
    want = rng.normal(size=(20, 3, 7)) * rng.uniform(0, 9, (20, 1, 1))
    got = want + rng.normal(size=want.shape)
    error, warnings = tallied(want, got)
    choice = want.argmax(-1)
    assert error.snr_db == pytest.approx(snr(want, got))
    assert error.cosine == pytest.approx(
        np.corrcoef([*want.flat, *-want.ravel()], [*got.flat, *-got.ravel()])[0, 1]
    )
    assert error.max_error == np.abs(want - got).max()
    assert error.top1_agreement == pytest.approx(100 * np.mean(choice == got.argmax(-1)))
    in_top3 = (np.argsort(-got)[..., :3] == choice[..., None]).any(-1)
    assert error.top3_agreement == pytest.approx(100 * in_top3.mean())
    assert not warnings


def test_ties_do_not_count_as_agreement():
    error, _ = tallied([[0.0, 0, 0, 0, 1]], [[0.0] * 5])
    assert (error.top1_agreement, error.top3_agreement, error.cosine) == (0, 0, 0)


@pytest.mark.parametrize("values", [[1.0, -np.inf], [0.0, 0.0], [], 3.0, [True], [1j, 2]])
def test_equal_outputs_have_no_error(values):
    error, warnings = tallied([values], [values])
    assert (error.snr_db, error.max_error, warnings) == (MAX_DB, 0, [])


def test_integers_are_counted_and_not_ranked():
    error, _ = tallied([[1, 2, 3, 4]], [[1, 2, 3, 5]])
    assert (error.equal_values, error.top1_agreement) == (75, None)


def test_nan_fails_any_limit():
    error, (warning,) = tallied([[1.0, 2.0]] * 2, [[1.0, 2.0], [1.0, np.nan]])
    assert error.snr_db == -MAX_DB
    assert "NaN or infinity for 1 sample" in warning


def test_missing_values_are_errors():
    error, (warning,) = tallied([[3.0, 4.0]], [[3.0]])
    assert error.max_error == 4
    assert "another size" in warning


@pytest.mark.parametrize("axis", [1, 2])
def test_scores_beside_boxes_collapse(axis):
    want = np.random.default_rng(0).uniform(size=(4, 1, 50, 6)) * [640, 640, 640, 640, 1, 1]
    want = np.moveaxis(want, -1, 1 + axis)
    error, _ = tallied(want, got := np.round(want / 2.5) * 2.5)
    assert error.snr_db > 45
    small = (np.take(side, [4, 5], 1 + axis) for side in (want, got))
    assert error.small_columns_snr_db == pytest.approx(snr(*small))
    assert any(f.margin_db < 0 and "small columns" in f.loss for f in Gate().findings([error]))


def test_absent_classes_have_not_collapsed():
    scores = np.exp(np.random.default_rng(0).normal(size=(30, 1, 4)) - [0, 0, 0, 12])
    want = scores / scores.sum(-1, keepdims=True)
    error, _ = tallied(want, np.round(want * 256) / 256, "classes")
    assert error.small_columns_snr_db is None and Gate().findings([error])[0].margin_db > 0
