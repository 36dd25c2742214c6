"""Fits a sample's arrays to the inputs of a model, and finds the signatures that it feeds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from ptq.analysis.guards import inputs_with_missing_values
from ptq.analysis.masks import mask_inputs
from ptq.data.arrays import FileArray
from ptq.data.samples import Sample
from ptq.errors import DataError, suggestion
from ptq.graph import Array, DType, Form, Model, Signature, Tensor
from ptq.text import counted

ANY_SIZE = -1

Feeds = dict[int, dict[str, Any]]
"""`feeds[signature's position][input name]` is the input's values, or their key in a sample."""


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


def converted(
    values: Array, form: Form, what: str, is_mask: bool = False, has_gaps: bool = False
) -> Array:
    """A contiguous copy of `values` in the type that `Sample.inputs` has for this form.

    A mask may hold minus infinity. An input that `has_gaps` marks them with NaN or infinity.
    """
    dtype = form.dtype
    if dtype is DType.STRING and values.dtype.kind in "SUO":
        texts = [v if isinstance(v, bytes) else str(v).encode() for v in values.flat]
        return np.array(texts, np.bytes_).reshape(values.shape)
    widest = np.complex128 if dtype.numpy.kind == "c" else np.float64
    if not np.can_cast(values.dtype, widest, "same_kind") or dtype is DType.STRING:
        wanted = DType.FLOAT32 if form.is_quantized else dtype
        raise DataError(f"{what} has the type {values.dtype}; give {wanted} values")
    if not (np.isfinite(values).all() or has_gaps or (is_mask and (values < np.inf).all())):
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
    """Refuses integers far outside a quantized input's range: they were meant as stored values."""
    if values.dtype.name != form.dtype or form.scale.size > 1 or not values.size:
        return
    low, high = form.span
    if values.min() < low - (high - low) or values.max() > high + (high - low):
        raise DataError(
            f"{what} holds {form.dtype} values from {values.min()} to {values.max()}, but the "
            f"input takes real values from {low:.4g} to {high:.4g}; "
            f"give (stored - {form.zero}) * {form.step:.9g} as floats"
        )


class Feeder:
    """Matches a user's samples, in any of their forms, to the inputs of a model's signatures."""

    def __init__(self, model: Model) -> None:
        self.model, self.entries = model, model.entries
        # An entry without inputs, such as one that resets state, runs only where it is named.
        with_inputs = [i for i, entry in enumerate(self.entries) if entry.inputs]
        self._default = with_inputs or list(range(len(self.entries)))
        self._masks = {tensor for tensor in mask_inputs(model) if tensor.is_float}
        self._with_gaps = inputs_with_missing_values(model)
        self._other_names = [_tensor_names(entry) for entry in self.entries]
        self._orders = [_input_order(entry) for entry in self.entries]

    def located(self, sample: Any, what: str) -> tuple[Mapping[Any, Any], Feeds]:
        """A sample's values by key, and the key of each input of the entries that it holds."""
        match sample:
            case (str() | None as signature, Mapping() as held):
                return held, self._keys(held, what, signature)
            case Mapping():
                return sample, self._keys(sample, what)
        values = sample if isinstance(sample, list | tuple) else [sample]
        return dict(enumerate(values)), self._places(len(values), what)

    def feeds(self, sample: Any, what: str) -> Feeds:
        """The arrays of a sample in any of its forms, for the entries whose inputs it holds."""
        held, keys = self.located(sample, what)
        return {
            i: {name: as_array(held[key], _input(what, name)) for name, key in names.items()}
            for i, names in keys.items()
        }

    def unbatched(self, feeds: Feeds) -> list[Feeds]:
        """Splits a batch for a model that takes one sample at a time."""
        sizes = {values.shape[:1] for arrays in feeds.values() for values in arrays.values()}
        if len(sizes) != 1 or sizes <= {(), (0,), (1,)} or self._fitting(feeds):
            return [feeds]
        rows = [
            {
                i: {name: v[row : row + 1] for name, v in arrays.items()}
                for i, arrays in feeds.items()
            }
            for row in range(*sizes.pop())
        ]
        # An array that lacks the batch axis is one sample of a wrong shape, and no batch.
        is_batch = any(
            all(shape == arrays[name].shape for name, shape in self._shapes(i, arrays).items())
            for i, arrays in rows[0].items()
        )
        return rows if is_batch else [feeds]

    def samples(self, number: int, feeds: Feeds, what: str) -> Iterator[Sample]:
        """One sample for each entry that its arrays fit."""
        if not (fitting := self._fitting(feeds)):
            raise DataError(self._misfit(feeds, what))
        for i, arrays in fitting.items():
            inputs = {
                name: converted(
                    arrays[name],
                    tensor.form,
                    _input(what, name),
                    tensor in self._masks,
                    tensor in self._with_gaps,
                )
                for name, tensor in self.entries[i].inputs.items()
            }
            yield Sample(number, i, inputs)

    def _fitting(self, feeds: Feeds) -> Feeds:
        fitting: Feeds = {}
        for i, arrays in feeds.items():
            shapes = self._shapes(i, arrays)
            if None not in shapes.values():
                fitting[i] = {name: arrays[name].reshape(shape) for name, shape in shapes.items()}
        return fitting

    def _shapes(self, i: int, arrays: dict[str, Array]) -> dict[str, tuple[int, ...] | None]:
        inputs = self.entries[i].inputs
        return {name: fitted_shape(values.shape, inputs[name]) for name, values in arrays.items()}

    def _misfit(self, feeds: Feeds, what: str) -> str:
        problems = [
            f"the shape {shape_text(arrays[name].shape)} where the input {name!r}{self._of(i)} "
            f"takes {shape_text(self.entries[i].inputs[name].open_shape)}"
            for i, arrays in feeds.items()
            for name, shape in self._shapes(i, arrays).items()
            if shape is None
        ]
        return (
            f"{what} has {', and '.join(problems[:4])}; give each sample that shape, "
            "with or without a batch axis of 1, and stack samples on axis 0"
        )

    def _keys(self, given: Collection[Any], what: str, signature: str | None = None) -> Feeds:
        """Which of the `given` keys holds each input, for the entries that find all of theirs."""
        positions = self._positions(signature, what)
        found: Feeds = {
            i: {
                name: name if name in given else alias
                for name, alias in self._other_names[i].items()
            }
            for i in positions
        }
        missing = {i: [name for name, key in found[i].items() if key not in given] for i in found}
        if complete := {i: keys for i, keys in found.items() if not missing[i]}:
            return complete
        if len(given) == len({name for keys in found.values() for name in keys}) == 1:
            return {i: dict.fromkeys(keys, *given) for i, keys in found.items()}
        nearest = min(positions, key=lambda i: (len(missing[i]) - len(found[i]), len(missing[i])))
        raise DataError(
            f"{what} lacks the input {_quoted(missing[nearest])}{self._of(nearest)}, and has "
            f"{f'the keys {_quoted(given)}' if given else 'no keys'}; give one key per input name"
        )

    def _positions(self, signature: str | None, what: str) -> list[int]:
        keys = [entry.key for entry in self.entries]
        if signature is None:
            return self._default
        if signature in keys:
            return [keys.index(signature)]
        named = [key for key in keys if key is not None]
        fix = suggestion(signature, named) if named else "it has none, so give the dict alone"
        raise DataError(f"{what} names the signature {signature!r}, which the model lacks; {fix}")

    def _places(self, count: int, what: str) -> Feeds:
        found: Feeds = {
            i: {name: place for place, name in enumerate(self._orders[i])}
            for i in self._default
            if len(self._orders[i]) == count
        }
        if not found:
            order = self._orders[first := self._default[0]]
            raise DataError(
                f"{what} holds {counted(count, 'array')}, but the model takes "
                f"{counted(len(order), 'input')}{self._of(first)}; give {_quoted(order)} "
                "and nothing else, in this order or by name"
            )
        return found

    def _of(self, i: int) -> str:
        return f" of the signature {self.entries[i].key!r}" if len(self.entries) > 1 else ""


def _tensor_names(entry: Signature) -> dict[str, str]:
    """The other key that each input answers to: its tensor's name, if that is unambiguous."""
    uses = Counter([*entry.inputs, *(tensor.name for tensor in entry.inputs.values())])
    return {name: t.name if uses[t.name] == 1 else name for name, t in entry.inputs.items()}


def _input_order(entry: Signature) -> list[str]:
    """The inputs in the order of a sample that is a list: the subgraph's, as in TensorFlow."""
    return sorted(entry.inputs, key=lambda name: entry.subgraph.inputs.index(entry.inputs[name]))


def _input(what: str, name: str) -> str:
    return f"the input {name!r} of {what}"


def _quoted(names: Collection[Any]) -> str:
    return ", ".join([*map(repr, list(names)[:20]), *["..."] * (len(names) > 20)])
