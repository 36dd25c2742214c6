"""Chooses a precision for each operator, to meet a goal for size, accuracy or RAM."""

from ptq.tuning.goals import Goal
from ptq.tuning.scores import Metric
from ptq.tuning.start import Start
from ptq.tuning.tuner import Tuned, input_files, tune

__all__ = ["Goal", "Metric", "Start", "Tuned", "input_files", "tune"]
