"""Targets: what each runtime or chip can run, and how well."""

from ptq.targets.legality import Finding, caveats, findings, shortcomings, variant_notes, violations
from ptq.targets.target import Status, Support, Target, load_target, target_for

__all__ = [
    "Finding",
    "Status",
    "Support",
    "Target",
    "caveats",
    "findings",
    "load_target",
    "shortcomings",
    "target_for",
    "variant_notes",
    "violations",
]
