"""Runs ptq and litert-quantizer as whole processes, and measures them. Needs Linux."""

import os
import resource
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

PTQ = [sys.executable, "-m", "ptq"]
RIVAL_HELP = "A Python that has litert-quantizer 0.11.0, which needs an environment of its own."
OUTPUT = "out.tflite"
_RIVAL = Path(__file__).with_name("rival.py")


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    """The peak resident memory of the process and its children together."""
    anonymous_megabytes: float
    """The same without mapped files, which the system can drop."""
    cpu_seconds: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


def ptq_apply(
    recipe: str | Path, model: Path, output: Path, data: Path | None = None, *, check: bool = False
) -> list[object]:
    return [
        *PTQ,
        "apply",
        recipe,
        model,
        "-o",
        output,
        *["--no-check"] * (not check),
        *["--data", data] * bool(data),
    ]


def rival_apply(
    python: str, recipe: str, model: Path, output: Path, data: Path | None = None, mode: str = ""
) -> list[object]:
    return [python, _RIVAL, recipe, model, output, data or "", mode]


def measured(command: list[object]) -> Cost:
    return _once(command, watches=True)


def compared(commands: list[list[object]], repeats: int) -> list[Cost]:
    """The commands take turns, so that a busy spell of the machine slows them all.

    Watching memory takes time too, so that has a run of its own. The time is the others' median.
    """
    costs = list(map(measured, commands))
    rounds = [[_once(c, watches=False).seconds for c in commands] for _ in range(repeats)]
    times = map(median, zip(*rounds, strict=True))
    return [cost._replace(seconds=seconds) for cost, seconds in zip(costs, times, strict=True)]


def _once(command: list[object], *, watches: bool) -> Cost:
    memory, is_over = [(0, 0)], threading.Event()

    def watch() -> None:
        while watches and not is_over.wait(0.025):
            memory.append(_memory(process.pid))

    # Neither an earlier output nor its way to the disk is this run's work.
    for part in command:
        if isinstance(part, Path) and part.name == OUTPUT:
            part.unlink(missing_ok=True)
    os.sync()
    start, cpu_before = time.perf_counter(), _cpu_seconds_of_children()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **quiet) as process:
        threading.Thread(target=watch).start()
        status = process.wait()
        seconds = time.perf_counter() - start
        is_over.set()
    if status:
        raise SystemExit(f"this failed with status {status}: {' '.join(map(str, command))}")
    resident, anonymous = (max(each) / 1e6 for each in zip(*memory, strict=False))
    return Cost(seconds, resident, anonymous, _cpu_seconds_of_children() - cpu_before)


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _memory(pid: int) -> tuple[int, int]:
    """The resident and the anonymous bytes that a process and its children hold now.

    The first is at least the most that one of them has held alone.
    """
    now = most = anonymous = 0
    family = [pid]
    for member in family:
        with suppress(OSError, KeyError):
            for children in Path(f"/proc/{member}/task").glob("*/children"):
                family += map(int, children.read_text().split())
            lines = Path(f"/proc/{member}/status").read_text().splitlines()
            sizes = {line.split(":")[0]: line.split()[1] for line in lines if "kB" in line}
            now, most = now + int(sizes["VmRSS"]), max(most, int(sizes["VmHWM"]))
            anonymous += int(sizes["RssAnon"])
    return 1024 * max(now, most), 1024 * anonymous
