"""Runs the float model on samples, and keeps statistics that merge."""

from ptq.calibration.calibrator import Calibrator, Measurements, Request
from ptq.calibration.measures import Histogram, Measure, Moments, Peaks, Products, Range, Reaches
from ptq.calibration.statistics import Statistics
from ptq.calibration.store import Stage
from ptq.calibration.workers import Workers

__all__ = [
    "Calibrator",
    "Histogram",
    "Measure",
    "Measurements",
    "Moments",
    "Peaks",
    "Products",
    "Range",
    "Reaches",
    "Request",
    "Stage",
    "Statistics",
    "Workers",
]
