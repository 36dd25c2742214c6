"""The true class of each sample."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ptq.data.arrays import open_arrays
from ptq.data.samples import Samples
from ptq.data.values import as_array
from ptq.errors import DataError
from ptq.files import PathLike
from ptq.graph import Array
from ptq.text import counted


def load_labels(source: PathLike | ArrayLike, samples: Samples) -> Array:
    """Integer classes, to be indexed by `Sample.number`: one for each sample, or for each token.

    A token whose label is negative, such as padding, is not counted.
    """
    if isinstance(source, str | os.PathLike):
        what, found = f"the labels in {source}", open_arrays(Path(source))
        if isinstance(found, dict):
            raise DataError(f"{source} is an archive; save the labels alone, with numpy.save")
        labels = found.whole()
    else:
        what, labels = "the labels", as_array(source, "the list of labels")
    if not labels.size or not labels.ndim or _is_one_hot(labels):
        raise DataError(
            f"{what} have the shape {list(labels.shape)}; give one class for each sample or token "
            "(for one-hot labels, their argmax)"
        )
    if len(labels) != (count := max(samples.numbers, default=-1) + 1):
        raise DataError(
            f"got {counted(len(labels), 'label')} for {counted(count, 'sample')}; "
            "give one class for each sample, in the same order"
        )
    if labels.dtype.kind not in "biu":
        raise DataError(f"{what} have the type {labels.dtype}; give class numbers as integers")
    is_per_token = labels.size > len(labels)
    if (least := labels.max() if is_per_token else labels.min()) < 0:
        raise DataError(f"{what} hold {least}; number the classes from 0")
    return (labels if is_per_token else labels.reshape(-1)).astype(np.int64)


def _is_one_hot(labels: Array) -> bool:
    if labels.ndim < 2 or labels.shape[-1] < 2 or labels.dtype.kind not in "biuf":
        return False
    return bool(labels.min() == 0 and (labels.sum(-1) == 1).all())
