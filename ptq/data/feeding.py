"""Fits a sample's arrays to the inputs of a model, and finds the signatures that it feeds."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import combinations
from math import prod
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

LABEL_NAME = re.compile(
    r"(labels?|targets?|class(es)?|category)([ _-]?(ids?|idx|index|names?))?"
    r"|y(_(true|train|test|val|eval))?|ground[ _]truth|arr_1",
    re.IGNORECASE,
)
"""A key or a column that holds classes, unless an input has that name."""


def as_array(value: Any, what: str) -> Array:
    try:
        return value.whole() if isinstance(value, FileArray) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{what} is not an array ({error}); give a numpy array") from None


def fitted_shape(shape: tuple[int, ...], tensor: Tensor) -> tuple[int, ...] | None:
    """`shape` as the input takes it, or None if it does not fit.

    Axes of size 1 may be missing, and a row of the right length fills the whole input.
    """
    wanted, single = tensor.open_shape, single_shape(tensor)
    if ANY_SIZE not in single and squeezed(shape) in (squeezed(single), (prod(single),)):
        return single
    optional = [axis for axis, size in enumerate(wanted) if size == 1 or not axis]
    for missing in combinations(optional, max(len(wanted) - len(shape), 0)):
        full = list(shape)
        for axis in missing:
            full.insert(axis, 1)
        if len(full) == len(wanted) and all(
            want in (size, ANY_SIZE) for size, want in zip(full, wanted, strict=True)
        ):
            return tuple(full)
    return None


def single_shape(tensor: Tensor) -> tuple[int, ...]:
    """The shape of an input, with a dynamic batch set to 1."""
    shape = tensor.open_shape
    return (1, *shape[1:]) if len(shape) > 1 and shape[0] == ANY_SIZE else shape


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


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

    @property
    def signatures(self) -> dict[int, Signature]:
        """By position, the entries that a sample without a signature key may feed."""
        return {i: self.entries[i] for i in self._default}

    @property
    def sole_inputs(self) -> dict[int, tuple[str, Tensor]]:
        """For each entry that takes one input, its name and its tensor."""
        inputs = {i: list(entry.inputs.items()) for i, entry in enumerate(self.entries)}
        return {i: pairs[0] for i, pairs in inputs.items() if len(pairs) == 1}

    @property
    def takes_gaps(self) -> bool:
        """Whether the model replaces missing values of an input."""
        return bool(self._with_gaps)

    def takes(self, shape: tuple[int, ...]) -> bool:
        """Whether one array of this shape is a sample."""
        return any(fitted_shape(shape, t) is not None for _, t in self.sole_inputs.values())

    def located(self, sample: Any, what: str) -> tuple[Mapping[Any, Any], Feeds]:
        """A sample's values by key, and the key of each input of the entries that it holds."""
        match sample:
            case (str() | None as signature, Mapping() as held):
                return held, self._keys(held, what, signature)
            case Mapping():
                return sample, self._keys(sample, what)
        is_listed = isinstance(sample, list | tuple) and not self._is_one_array(sample)
        values = sample if is_listed else [sample]
        return dict(enumerate(values)), self._places(len(values), what)

    def without_labels(self, sample: Any) -> tuple[Any, Any]:
        """Splits `(x, y)`, `(x1, x2, y)` or `(x, y, weights)`. Otherwise the labels are None."""
        counts = {len(self._orders[i]) for i in self._default}
        match sample:
            case (str() | None, Mapping()):
                return sample, None
            case (Mapping() as inputs, labels, *rest) if len(rest) < 2:
                return inputs, labels
            case (tuple() | list() as inputs, labels) if _are_arrays(inputs):
                if len(inputs) in counts:
                    return inputs, labels
        if not isinstance(sample, list | tuple) or self._is_one_array(sample):
            return sample, None
        if len(sample) not in counts and len(sample) - 1 in counts - {0}:
            return sample[:-1], sample[-1]
        return (sample[:1], sample[1]) if len(sample) == 3 and counts == {1} else (sample, None)

    def label_key(self, held: Mapping[Any, Any], keys: Feeds) -> Any:
        """The key of a sample's labels, or None. `held` and `keys` are from `located`."""
        used = {key for names in keys.values() for key in names.values()}
        return next((key for key in held if key not in used and _names_labels(key)), None)

    def feeds(self, sample: Any, what: str) -> tuple[Feeds, Any]:
        """The arrays of a sample for the entries whose inputs it holds, and any labels."""
        sample, labels = self.without_labels(sample)
        held, keys = self.located(sample, what)
        if labels is None and (label_key := self.label_key(held, keys)) is not None:
            labels = held[label_key]
        feeds = {
            i: {name: as_array(held[key], _input(what, name)) for name, key in names.items()}
            for i, names in keys.items()
        }
        return feeds, labels

    def unbatched(self, feeds: Feeds, label_count: int | None) -> list[Feeds]:
        """Splits a batch into its samples. Anything else is one sample."""
        arrays = [values for each in feeds.values() for values in each.values()]
        sizes = {values.shape[:1] for values in arrays}
        if len(sizes) != 1 or sizes <= {(), (0,), (1,)}:
            return [feeds]
        has_labels = sizes == {(label_count,)}
        if not all(_has_free_batch(self.entries[i], has_labels) for i in self._fitting(feeds)):
            return [feeds]
        rows = [
            {i: {name: v[row : row + 1] for name, v in each.items()} for i, each in feeds.items()}
            for row in range(*sizes.pop())
        ]
        # A vector is one sample, of a wrong shape perhaps, unless the input itself is a vector.
        has_batch_axis = any(values.ndim > 1 for values in arrays)
        is_batch = any(
            has_batch_axis or all(len(t.shape) == 1 for t in self.entries[i].inputs.values())
            for i in self._fitting(rows[0])
        )
        return rows if is_batch else [feeds]

    def _is_one_array(self, sample: list[Any] | tuple[Any, ...]) -> bool:
        """Whether a list holds the numbers of the only input, rather than one item per input."""
        counts = {len(self._orders[i]) for i in self._default}
        if counts != {1} or len(sample) < 2 or any(hasattr(v, "shape") and v.shape for v in sample):
            return False
        try:
            values = np.array(sample)
        except ValueError:  # Its items differ in shape, as a row and its label do.
            return False
        return values.dtype.kind in "biuf" and (len(sample) > 2 or self.takes(values.shape))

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
        others = [key for key in given if not _names_labels(key)] or list(given)
        if len(others) == len({name for keys in found.values() for name in keys}) == 1:
            return {i: dict.fromkeys(keys, others[0]) for i, keys in found.items()}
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


def _names_labels(key: Any) -> bool:
    return isinstance(key, str) and LABEL_NAME.fullmatch(key) is not None


def _are_arrays(items: Collection[Any]) -> bool:
    return all(getattr(item, "shape", ()) for item in items)


def _has_free_batch(entry: Signature, has_labels: bool) -> bool:
    """Whether the inputs start with a dynamic axis that counts samples, as labels or outputs do."""
    tensors = [*entry.inputs.values(), *([] if has_labels else entry.outputs.values())]
    has_rows = any(len(tensor.shape) > 1 for tensor in entry.inputs.values())
    return has_rows and all(tensor.open_shape[:1] == (ANY_SIZE,) for tensor in tensors)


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
