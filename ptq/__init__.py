"""Post-training quantization for TFLite (LiteRT) models.

from ptq import Quantizer

Quantizer("model.tflite").quantize("int8-static", data=samples).save("model.int8.tflite")
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ptq.errors import CheckError, Error

if TYPE_CHECKING:
    from ptq.calibration import Statistics
    from ptq.data import ImageFolder, SoundFolder
    from ptq.quantizer import Quantizer
    from ptq.recipe.schema import Recipe
    from ptq.reports.inspection import inspect
    from ptq.result import Result
    from ptq.validation.recording import run
    from ptq.validation.validate import validate

__all__ = [
    "CheckError",
    "Error",
    "ImageFolder",
    "Quantizer",
    "Recipe",
    "Result",
    "SoundFolder",
    "Statistics",
    "inspect",
    "run",
    "validate",
]

_HOMES = {
    "ImageFolder": "ptq.data",
    "Quantizer": "ptq.quantizer",
    "Recipe": "ptq.recipe.schema",
    "Result": "ptq.result",
    "SoundFolder": "ptq.data",
    "Statistics": "ptq.calibration",
    "inspect": "ptq.reports.inspection",
    "run": "ptq.validation.recording",
    "validate": "ptq.validation.validate",
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that the command line and child processes start fast.
    if name not in _HOMES:
        raise AttributeError(f"module 'ptq' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
