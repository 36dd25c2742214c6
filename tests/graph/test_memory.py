import subprocess
import sys

import pytest

from ptq.formats import save_model
from tests.builder import Net

PEAK = """
import re, sys, ptq
ptq.Quantizer(sys.argv[1]).quantize("int8-dynamic").save(sys.argv[2])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_model_is_never_held_whole(tmp_path):
    def peak_bytes(layers):
        net = Net()
        x, weights = net.input(1, 1024), net.weights(1024, 1024).stored()
        for _ in range(layers):
            x = net.dense(x, weights=net.const(weights))
        save_model(net.model(y=x), tmp_path / "in")
        command = [sys.executable, "-c", PEAK, tmp_path / "in", tmp_path / "out"]
        return 1024 * int(subprocess.check_output(command))

    assert peak_bytes(60) - peak_bytes(20) < 40 * 4 * 1024**2 / 4
