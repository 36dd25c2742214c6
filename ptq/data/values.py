"""Brings one array into the shape and type of one input, or says why it cannot be done."""

from typing import Any

import numpy as np

from ptq.data.arrays import FileArray
from ptq.errors import DataError
from ptq.graph import Array, DType, Form, Tensor

ANY_SIZE = -1


def as_array(value: Any, what: str) -> Array:
    try:
        return value.whole() if isinstance(value, FileArray) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{what} is not an array ({error}); give a numpy array") from None


def fitted_shape(shape: tuple[int, ...], tensor: Tensor) -> tuple[int, ...] | None:
    """`shape` as the input takes it, with a batch axis if it lacks one; None if it does not fit."""
    wanted = tensor.open_shape
    shape = (1, *shape) if len(shape) < len(wanted) else shape
    fits = len(shape) == len(wanted) and all(
        want in (size, ANY_SIZE) for size, want in zip(shape, wanted, strict=True)
    )
    return shape if fits else None


def shape_text(shape: tuple[int, ...]) -> str:
    return f"[{', '.join('any' if size == ANY_SIZE else str(size) for size in shape)}]"


def converted(values: Array, form: Form, what: str, is_mask: bool = False) -> Array:
    """A contiguous copy of `values` in the type that `Sample.inputs` has for this form."""
    dtype = form.dtype
    if dtype is DType.STRING and values.dtype.kind in "SUO":
        texts = [v if isinstance(v, bytes) else str(v).encode() for v in values.flat]
        return np.array(texts, np.bytes_).reshape(values.shape)
    widest = np.complex128 if dtype.numpy.kind == "c" else np.float64
    if not np.can_cast(values.dtype, widest, "same_kind") or dtype is DType.STRING:
        raise DataError(f"{what} has the type {values.dtype}; give {_held_as(form)} values")
    if not (np.isfinite(values).all() or (is_mask and (values < np.inf).all())):
        found = "NaN" if np.isnan(values).any() else "infinity"
        raise DataError(f"{what} holds {found}; remove the sample or correct its preprocessing")
    if form.is_quantized:
        _refuse_stored(values, form, what)
        return _floats(values, DType.FLOAT32, what)
    if dtype.is_integer or dtype is DType.BOOL:
        return _integers(values, dtype, what)
    if dtype.numpy.kind in "fc":
        return form.decode(_floats(values, dtype, what))
    raise DataError(f"{what} cannot be fed, as its type is {dtype}; export it as float32")


def _held_as(form: Form) -> DType:
    return DType.FLOAT32 if form.is_quantized else form.dtype


def _floats(values: Array, dtype: DType, what: str) -> Array:
    try:
        with np.errstate(over="raise", under="ignore"):
            return values.astype(dtype.numpy, order="C")
    except FloatingPointError:
        raise DataError(
            f"{what} holds {np.abs(values).max():g}, which is beyond {dtype}; scale the data"
        ) from None


def _integers(values: Array, dtype: DType, what: str) -> Array:
    least, greatest = (0, 1) if dtype is DType.BOOL else dtype.limits
    if values.dtype.kind not in "biu" and (fractions := values[values != np.floor(values)]).size:
        raise DataError(
            f"{what} holds {fractions[0]:g}, but the input is {dtype}; give whole numbers"
        )
    for value in (int(values.min(initial=0)), int(values.max(initial=0))):
        if not least <= value <= greatest:
            raise DataError(
                f"{what} holds {value}, but the input is {dtype}; "
                f"give values from {least} to {greatest}"
            )
    return values.astype(dtype.numpy, order="C")


def _refuse_stored(values: Array, form: Form, what: str) -> None:
    """Integers are real values too. Those far outside the input's range were meant as stored."""
    if values.dtype.name != form.dtype or form.scale.size > 1 or not values.size:
        return
    low, high = form.span
    if values.min() < low - (high - low) or values.max() > high + (high - low):
        raise DataError(
            f"{what} holds {form.dtype} values from {values.min()} to {values.max()}, but the "
            f"input takes real values from {low:.4g} to {high:.4g}; "
            f"give (stored - {form.zero}) * {form.step:.9g} as floats"
        )
