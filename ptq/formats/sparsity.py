"""Expands constants that store only their non-zero values."""

from math import prod

import numpy as np

from ptq.errors import ModelError
from ptq.graph.forms import Array
from ptq.graph.model import Tensor

_DENSE = 0
MAX_DENSE_VALUES = 1 << 30


def densified(tensor: Tensor) -> Array:
    """The stored values of a sparse constant, with zeros in the gaps."""
    assert tensor.buffer is not None
    try:
        if tensor.size > MAX_DENSE_VALUES:
            raise ValueError
        places = kept_places(tensor)
        dense = np.zeros(tensor.size, tensor.dtype.numpy)
        dense[places] = tensor.dtype.unpack(tensor.buffer.read(), places.size)
    except (ValueError, IndexError, TypeError, AttributeError, ZeroDivisionError):
        raise ModelError(f"the sparse tensor {tensor} is damaged; export the model again") from None
    return dense.reshape(tensor.shape)


def kept_places(tensor: Tensor) -> Array:
    """The flat position of each stored value."""
    sparsity, shape = tensor.sparsity, tensor.shape
    levels = dict(zip(sparsity.traversalOrder.tolist(), sparsity.dimMetadata, strict=True))
    strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
    # A blocked axis is walked twice: from block to block, and later within one.
    for inner, axis in enumerate(
        [] if sparsity.blockMap is None else sparsity.blockMap, len(shape)
    ):
        strides.append(strides[axis])
        strides[axis] *= levels[inner].denseSize
    places = np.zeros(1, np.int64)
    for axis, level in levels.items():
        is_dense = level.format == _DENSE
        counts = level.denseSize if is_dense else np.diff(level.arraySegments.values.astype(int))
        if np.sum(counts) * (places.size if is_dense else 1) > tensor.size:
            raise ValueError
        steps = np.tile(np.arange(counts), places.size) if is_dense else level.arrayIndices.values
        places = np.repeat(places, counts) + steps.astype(np.int64) * strides[axis]
    return places


def index_bytes(tensor: Tensor) -> int:
    """The bytes that the indices of a sparse constant take; 0 for a dense one."""
    levels = (tensor.sparsity and tensor.sparsity.dimMetadata) or ()
    vectors = [vector for level in levels for vector in (level.arraySegments, level.arrayIndices)]
    return sum(np.asarray(vector.values).nbytes for vector in vectors if vector)
