"""What a model computes, in numpy alone. Its integer arithmetic is exact."""

from ptq.reference.interpreter import Interpreter, run_operator
from ptq.reference.kernel import LITERT, MICRO, RuntimeRounding

__all__ = ["LITERT", "MICRO", "Interpreter", "RuntimeRounding", "run_operator"]
