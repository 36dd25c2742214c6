"""Targets: what each runtime or chip can run, and how well."""

from ptq.targets.legality import Finding, caveats, findings, shortcomings, variant_notes, violations
from ptq.targets.target import Status, Support, Target, bundle_target, load_target

__all__ = [
    "Finding",
    "Status",
    "Support",
    "Target",
    "bundle_target",
    "caveats",
    "findings",
    "load_target",
    "shortcomings",
    "variant_notes",
    "violations",
]
