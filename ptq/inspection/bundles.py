"""Describes a bundle: its sections, and each model in it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ptq.bundle import read_bundle
from ptq.inspection.description import describe
from ptq.inspection.records import Inspection
from ptq.record import Record
from ptq.text import byte_size, counted, table


class SectionRecord(Record):
    type: str
    name: str | None
    """As rules select it."""
    bytes: int
    model: Inspection | None
    """None also for the main model, which the bundle's own keys describe."""


class BundleInspection(Inspection):
    section: str
    """The main model's."""
    sections: list[SectionRecord]

    def __str__(self) -> str:
        return "\n\n".join(self._parts())

    def _parts(self) -> Iterator[str]:
        models = [(s.name, s.model) for s in self.sections if s.model] + [(self.section, self)]
        yield from (f"Section {name}\n\n{model.in_bundle()}" for name, model in models)
        rows = [(each.type, each.name, byte_size(each.bytes)) for each in self.sections]
        heading = f"A bundle of {counted(len(rows), 'section')}"
        yield f"{heading}\n{table(['type', 'name', '>size'], rows)}"


def inspect_bundle(path: Path, target: str | None = None) -> BundleInspection:
    bundle = read_bundle(path)
    main = describe(bundle.model(bundle.main), target)
    others = {
        section: describe(bundle.model(section), target)
        for section in bundle.models
        if section != bundle.main and not bundle.has_outside_weights(section)
    }
    main.bytes = bundle.size
    main.problems += [
        each.model_copy(update={"problem": f"in the section {section.name}, {each.problem}"})
        for section, model in others.items()
        for each in model.problems
    ]
    sections = [
        SectionRecord(type=s.kind, name=s.name or None, bytes=s.nbytes, model=others.get(s))
        for s in bundle.sections
    ]
    return BundleInspection(**dict(main), section=bundle.main.name, sections=sections)
