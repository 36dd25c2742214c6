"""Applies a plan to a graph, and checks that the result is legal."""

from ptq.transform.legality import Violation, violations

__all__ = ["Violation", "violations"]
