import pytest

from ptq import Error
from ptq.tuning.search import Goal, parse_size


@pytest.mark.parametrize(
    ("text", "count"),
    [(500, 500), ("500B", 500), ("48KiB", 49152), ("48 kB", 48000), ("1.1mb", 1100000)],
)
def test_sizes_take_units(text, count):
    assert parse_size(text) == count


@pytest.mark.parametrize("text", ["48KiBs", "", "0", "-1", "0.1", "1e3", "KiB", "48iB", True])
def test_bad_sizes_are_refused(text):
    with pytest.raises(Error, match="is not a size"):
        parse_size(text)


@pytest.mark.parametrize(
    "goal",
    [
        (None, None, None),
        (1, 2, None),
        (None, float("nan"), None),
        (None, "30", None),
        (None, None, -1),
    ],
)
def test_bad_goals_are_refused(goal):
    with pytest.raises(Error, match=r"--m(ax|in)-"):
        Goal.checked(*goal)
