"""Names the classes of measures, and holds the fields of those whose class is not at hand."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any, TypeVar

from ptq.calibration.measures import Histogram, Measure, Moments, Peaks, Products, Range
from ptq.errors import DataError, Error
from ptq.graph import Array

Kind = TypeVar("Kind", bound=Measure)
Fields = dict[str, Any]

BUILT_IN: dict[str, type[Measure]] = {
    kind.__name__: kind for kind in (Range, Histogram, Peaks, Moments, Products)
}


def kind_name(kind: type[Measure]) -> str:
    """Its name in keys and files. That of a plug-in's class says where to import it from."""
    is_built_in = BUILT_IN.get(kind.__name__) is kind
    return kind.__name__ if is_built_in else f"{kind.__module__}:{kind.__qualname__}"


def import_kind(name: str) -> type[Measure]:
    """Only for the name of a class that was requested, never for one that a file gives."""
    try:
        return BUILT_IN.get(name) or resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        raise _not_importable(name) from None


def require_importable(kind: type[Measure]) -> None:
    if kind.__module__ == "__main__" or import_kind(kind_name(kind)) is not kind:
        raise _not_importable(kind_name(kind))


def _not_importable(name: str) -> Error:
    return Error(
        f"the processes that calibrate cannot import the measure {name}; define it at the top "
        "level of a module other than the script, and install that on every worker"
    )


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Names the measure in a fault of its code, which can raise anything."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise Error(f"the measure {name} failed: {error!r}; correct its code") from error


def fields_of(measure: Measure) -> Fields:
    return {field.name: getattr(measure, field.name) for field in dataclasses.fields(measure)}


@dataclasses.dataclass
class Unbuilt(Measure):
    """A plug-in's measure from a file. It stays plain data until a request brings its class."""

    parts: list[Fields]
    """Only the class knows how to merge them."""

    @classmethod
    def of(cls, measure: Measure) -> Unbuilt:
        return measure if isinstance(measure, Unbuilt) else cls([fields_of(measure)])

    def add(self, values: Array) -> None:
        raise NotImplementedError

    def merge(self, other: Unbuilt) -> None:
        self.parts = other.parts + self.parts

    def build(self, kind: type[Kind]) -> Kind:
        merged, *others = (_built(kind, copy.deepcopy(part)) for part in self.parts)
        for measure in others:
            with blaming(kind_name(kind)):
                measure.merge(merged)
            merged = measure
        return merged


def _built(kind: type[Kind], values: Fields) -> Kind:
    is_argument = {field.name: field.init for field in dataclasses.fields(kind)}
    if values.keys() != is_argument.keys():
        raise DataError(
            f"the statistics hold other fields of the measure {kind_name(kind)} than it has now; "
            "run `ptq calibrate` again"
        )
    measure = kind(**{name: value for name, value in values.items() if is_argument[name]})
    for name, value in values.items():
        setattr(measure, name, value)
    return measure
