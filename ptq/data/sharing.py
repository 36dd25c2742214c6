"""Reads one source of data for several models, of which it may fit only some."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import tee
from typing import TypeVar

from ptq.data.loading import Data, load_samples
from ptq.data.samples import Samples
from ptq.errors import DataError, listing
from ptq.graph import Model

Key = TypeVar("Key")


def load_for_each(data: Data, models: Mapping[Key, Model]) -> dict[Key, Samples | DataError]:
    """For each model its samples, or why there are none. Raises if the data fits no model."""
    sources = tee(data, len(models)) if isinstance(data, Iterator) else [data] * len(models)
    found: dict[Key, Samples | DataError] = {}
    for (key, model), source in zip(models.items(), sources, strict=True):
        try:
            found[key] = load_samples(source, model)
        except DataError as error:
            found[key] = error
    if not any(isinstance(each, Samples) for each in found.values()):
        causes = dict.fromkeys(map(str, found.values()))
        heading = "the data fits none of the models"
        raise DataError(listing(heading, causes) if len(causes) > 1 else next(iter(causes)))
    return found
