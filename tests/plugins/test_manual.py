"""docs/plugins.md names the whole interface, and its samples work."""

import re
from pathlib import Path

import numpy as np

from ptq import plugin
from tests.builder import Net

PAGE = (Path(__file__).parents[2] / "docs/plugins.md").read_text()
SAMPLES = {"__name__": __name__}
for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
    exec(block, SAMPLES)
SquareAsMul = SAMPLES["SquareAsMul"]


def test_every_export_is_named():
    assert [name for name in plugin.__all__ if not re.search(rf"`{name}\b", PAGE)] == []


def test_the_sample_reads_weights():
    net = Net()
    [layer] = net.model(y=net.dense(net.input(1, 32))).operators
    [peaks] = SAMPLES["channel_peaks"](layer)
    np.testing.assert_array_equal(peaks, np.abs(layer.inputs[1].stored()).max(1))
