"""Rewrites of the float model that keep its function. They all run before planning."""

from ptq.passes.base import Pass, PassContext, Rewrite
from ptq.passes.manager import PassManager, Prepared

__all__ = ["Pass", "PassContext", "PassManager", "Prepared", "Rewrite"]
