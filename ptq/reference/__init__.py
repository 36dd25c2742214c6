"""What a model computes, in numpy alone. Its integer arithmetic is exact."""

from ptq.reference.evaluator import Evaluator, run_operator
from ptq.reference.rounding import LITERT, MICRO, Rounding

__all__ = ["LITERT", "MICRO", "Evaluator", "Rounding", "run_operator"]
