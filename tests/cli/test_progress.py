from types import SimpleNamespace

from ptq.cli import terminal
from ptq.progress import announce, as_part, listening, tracked


def test_progress_follows_the_costs_and_says_how_long_is_left(monkeypatch, capsys):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(terminal, "time", clock)
    costs = [600, 0, 4500, 880, 20]
    with terminal.showing_progress():
        clock.now = 1000
        for cost in tracked("Quantizing", costs, costs):
            clock.now += cost
    assert capsys.readouterr().err.splitlines() == [
        "Quantizing: 0%",
        "Quantizing: 10%, about 1 h 30 min left",
        "Quantizing: 85%, about 15 min left",
        "Quantizing: 99%, about 20 s left",
    ]


def test_parts_share_one_bar():
    shares = []
    with listening(lambda _, done, total: shares.append(done / total)):
        for number in range(2):
            with as_part(number, 2):
                announce("Calibrating", 4, 8)
    assert shares == [0.25, 0.75]
