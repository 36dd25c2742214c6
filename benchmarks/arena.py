"""Holds the estimated arena against the least in which TFLite Micro's interpreter runs.

python -m benchmarks.arena MODEL.tflite...
"""

import sys
from bisect import bisect_left
from functools import partial
from pathlib import Path

from ptq.export.firmware.arena import arena_of
from ptq.formats import read_model
from ptq.text import table
from tests.firmware.micro import runs_in


def measured(path):
    content, estimate = path.read_bytes(), arena_of(read_model(path)).nbytes
    sizes = range(estimate // 32 * 16, 2 * estimate, 16)
    place = bisect_left(sizes, True, key=partial(runs_in, content))
    return path.name, estimate, sizes[place] if place < len(sizes) else None


if __name__ == "__main__":
    print(table(["model", ">estimate", ">least"], [measured(Path(name)) for name in sys.argv[1:]]))
