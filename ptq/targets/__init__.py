"""Targets: the one oracle that says what runs where."""

from ptq.targets.legality import Finding, findings, violations
from ptq.targets.target import Target, Verdict, load_target

__all__ = ["Finding", "Target", "Verdict", "findings", "load_target", "violations"]
