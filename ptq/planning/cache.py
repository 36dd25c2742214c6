"""One float model and one source of statistics, with what is costly kept for the next recipe."""

from ptq.calibration import Calibrator
from ptq.graph import Model
from ptq.passes import PassManager
from ptq.planning.constants import Constants


class Cache:
    def __init__(self, model: Model, calibrator: Calibrator, *, is_dry: bool = False) -> None:
        """A dry one has no data, and leaves out the passes that need some."""
        self.model, self.calibrator, self.constants = model, calibrator, Constants()
        self.passes = PassManager(model, calibrator, is_dry=is_dry)
