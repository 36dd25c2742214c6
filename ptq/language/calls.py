"""How a language model is called: its metadata, its signatures and each input's values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from ptq.analysis.roles import (
    AUXILIARY,
    DECODE,
    EMBEDDERS,
    FED,
    FIRST_POSITION,
    GLOBAL_MASKS,
    LOCAL_MASKS,
    LOGITS,
    MASKS,
    PADDING_MASKS,
    PARAMETERS,
    POSITIONS,
    PREFILL,
    TOKENS,
)
from ptq.errors import ModelError, extra
from ptq.formats.container import MODEL
from ptq.formats.litertlm import EXTRA, Bundle
from ptq.graph import Array, DType, Model, Signature, Tensor

_HIDDEN = {
    DType.BOOL: False,
    DType.FLOAT16: -45824,
    DType.FLOAT32: -0.7 * float(np.finfo(np.float32).max),
}
"""What a mask holds for a position that may not be seen."""
_UNBOUNDED = 1 << 20
_OPEN_LENGTH = 128
"""How many tokens a model without caches gets, if it takes any number."""


def llm_metadata(bundle: Bundle) -> Any:
    return _message(bundle, "llm_metadata_pb2", "LlmMetadata")


def executor_metadata(bundle: Bundle) -> Any:
    return _message(bundle, "executor_metadata_pb2", "ExecutorMetadata").llm_executor_metadata


def _message(bundle: Bundle, module: str, name: str) -> Any:
    """A metadata section as a protobuf message, which is empty if the bundle has none."""
    message = getattr(extra(f"litert_lm_builder.runtime.proto.{module}", EXTRA), name)()
    if section := bundle.find(f"{name}Proto"):
        try:
            message.ParseFromString(bytes(bundle.content(section).memory()))
        except extra("google.protobuf.message", EXTRA).DecodeError:
            raise ModelError(
                f"{bundle.label_of(section)} is damaged; export or download it again"
            ) from None
    return message


@dataclass(frozen=True, eq=False)
class Step:
    """A signature that takes the next tokens."""

    entry: int
    signature: Signature
    length: int
    states: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each state, by its name in `decode`: the input and the output that hold it here."""
    helpers: tuple[Step, ...] = ()
    """The signatures of the auxiliary model that compute some of its inputs."""
    update: Step | None = None
    """With split caches, the auxiliary signature that takes its outputs, and gives the states."""


class Calls:
    """The signatures of a language model. It refuses one that it cannot call as LiteRT-LM does."""

    def __init__(self, bundle: Bundle, model: Model) -> None:
        self._bundle, self._metadata = bundle, executor_metadata(bundle)
        auxiliary = bundle.find(MODEL, AUXILIARY)
        self._auxiliary = bundle.model(auxiliary).entries if auxiliary else []
        steps = [Step(n, each, _length(each)) for n, each in enumerate(model.entries)]
        predicting = sorted(filter(_logits, steps), key=_preference)
        if not predicting:
            self._refuse("none of its signatures takes tokens, and gives logits for each of them")
        self.is_cached = predicting[0].length == 1
        """Whether a passage takes many calls. If not, each call starts anew."""
        decodes = [step for step in predicting if step.length == 1] or predicting[:1]
        others = [step for step in steps if step.length and step not in decodes and self.is_cached]
        self.decodes = [*map(self._completed, decodes)]
        """An export may have one for each of several cache lengths."""
        self.decode = decode = self.decodes[0]
        """The signature that predicts. It takes one token, or else a whole passage."""
        self.chunks = sorted(map(self._completed, others), key=lambda step: step.length)
        """The signatures that take several tokens, the shortest first."""
        prefills = (step for step in self.chunks if str(step.signature.key).startswith(PREFILL))
        self.prefills = [step for step in prefills if self.decode_after(step) is decode]
        self.logits = _logits(decode)
        """The name of that output of `decode`."""
        self.vocabulary = decode.signature.outputs[self.logits].shape[-1]
        self.context = self.context_of(decode)
        """How many tokens a passage may have."""

    def decode_after(self, step: Step) -> Step:
        """The signature that predicts from the caches of a step."""
        fitting = (each for each in self.decodes if _shares_states(step, each))
        return step if step in self.decodes else next(fitting, self.decode)

    def context_of(self, decode: Step) -> int:
        """The length of the longest cache of one of `decodes`. Shorter ones are ring buffers."""
        if not self.is_cached:
            return decode.length
        masks = [t for name, t in decode.signature.inputs.items() if name in GLOBAL_MASKS]
        lengths = [mask.shape[-1] for mask in masks] or _cache_lengths(decode.update or decode)
        return max(lengths, default=self._metadata.max_history_size or _UNBOUNDED)

    def inputs(self, step: Step, tokens: Sequence[int], start: int) -> dict[str, Array]:
        """The inputs for some tokens: ids, positions and masks. Further rows are padded."""
        padding = 0, step.length - len(tokens)
        positions = np.pad(start + np.arange(len(tokens)), padding)
        end = start + len(tokens)
        inputs = {}
        for name, tensor in step.signature.inputs.items():
            role = _role(name, step.signature)
            if role in MASKS:
                values = self._mask(name, tensor, positions, len(tokens))
            elif role in TOKENS:
                values = np.pad(tokens, padding, constant_values=_pad_token(tensor))
            elif role in POSITIONS:
                values = positions
            elif role in PADDING_MASKS:
                values = np.arange(step.length) < len(tokens)
            elif role == FIRST_POSITION:
                values = np.array(start)
            elif role == PARAMETERS:
                values = np.pad([start, end, end], (0, tensor.size - 3)).reshape(tensor.shape)
            else:
                continue
            inputs[name] = np.broadcast_to(values, _shape(tensor)).astype(tensor.dtype.numpy, "C")
        return inputs

    def _mask(self, name: str, tensor: Tensor, positions: Array, rows: int) -> Array:
        keys, window = np.arange(tensor.shape[-1]), _UNBOUNDED
        if name in LOCAL_MASKS:
            # A ring buffer holds the latest tokens. Prefill reads it before it writes its chunk,
            # which has further columns.
            ring = self.decode.signature.inputs.get(name, tensor).shape[-1]
            latest = positions[0] - 1 if len(keys) > ring else positions[rows - 1]
            keys[:ring] = latest - (latest - keys[:ring]) % ring
            keys[ring:] += positions[0] - ring
            window = self._metadata.attention_mask_settings.sliding_window_size or ring
        ago = positions[:, None] - keys
        visible = (keys >= 0) & (ago >= 0) & (ago < window)
        visible[rows:] = False
        return np.where(visible, tensor.dtype is DType.BOOL, _HIDDEN[tensor.dtype])

    def _completed(self, step: Step) -> Step:
        """The step, with the source of each input that is not made from the tokens."""
        signature, states, helpers, update = step.signature, {}, {}, self._update(step)
        side = DECODE if str(signature.key).startswith(DECODE) else PREFILL
        stated = {
            getattr(buffer, f"{side}_input_name"): (
                buffer.decode_input_name,
                getattr(buffer, f"{side}_output_name"),
            )
            for buffer in self._metadata.state_buffers
        }
        for name, tensor in signature.inputs.items():
            self._check(name, step)
            if _role(name, signature) in FED:
                continue
            state, output = stated.get(name, (name, name))
            if output in (update or step).signature.outputs:
                states[state] = name, output
            elif helper := self._helper(name, tensor, step.length):
                helpers[helper.entry] = helper
            else:
                self._refuse(f"{_the_input(name, step)} is neither made from text nor a cache")
        return replace(step, states=states, helpers=(*helpers.values(),), update=update)

    def _check(self, name: str, step: Step) -> None:
        tensor, role = step.signature.inputs[name], _role(name, step.signature)
        is_open = tensor.open_shape != tensor.shape
        if is_open and (step.length == 1 or role not in (*TOKENS, *POSITIONS, *PADDING_MASKS)):
            self._refuse(f"{_the_input(name, step)} has a dynamic shape")
        if not _fits(role, tensor, step.length):
            self._refuse(f"{_the_input(name, step)} is {tensor.dtype} {list(tensor.shape)}")
        if role in EMBEDDERS and self._bundle.find(MODEL, EMBEDDERS[role]) is None:
            self._refuse(f"it lacks the section {EMBEDDERS[role]}, which makes {name!r}")

    def _helper(self, name: str, tensor: Tensor, length: int) -> Step | None:
        """The auxiliary signature that computes an input from the tokens and their positions."""
        for entry, signature in enumerate(self._auxiliary):
            is_fed = all(
                key in FED and _fits(key, t, length) for key, t in signature.inputs.items()
            )
            if is_fed and _has_shapes(signature.outputs, {name: tensor}):
                return Step(entry, signature, length)
        return None

    def _update(self, step: Step) -> Step | None:
        """The auxiliary signature that takes a step's caches, and its new keys and values."""
        known = step.signature.inputs | step.signature.outputs
        for entry, signature in enumerate(self._auxiliary):
            taken = {name: t for name, t in signature.inputs.items() if name not in FED}
            if taken and _has_shapes(known, taken):
                return Step(entry, signature, step.length)
        return None

    def _refuse(self, why: str) -> NoReturn:
        fix = "use a recipe like int8-dynamic or int4-dynamic, without data"
        if not self._bundle.is_archive:
            fix = "leave out --tokenizer, and give any samples as arrays"
        raise ModelError(f"ptq cannot run {self._bundle.label} on text: {why}; {fix}")


def _role(name: str, signature: Signature) -> str:
    """The usual name of an input. The only input is the tokens, whatever it is called."""
    tensor = signature.inputs[name]
    if name in PADDING_MASKS and len(tensor.shape) > 2:
        return MASKS[0]
    is_only = len(signature.inputs) == 1 and tensor.dtype in (DType.INT32, DType.INT64)
    return TOKENS[0] if is_only and name not in FED else name


def _pad_token(tokens: Tensor) -> int:
    """The token that a model tests for, to keep padding out of its recurrent state, or else 0."""
    for op in tokens.readers:
        constants = [tensor for tensor in op.operands if tensor.is_constant and tensor.size == 1]
        if op.kind in ("EQUAL", "NOT_EQUAL") and constants:
            return int(constants[0].stored().item())
    return 0


def _shape(tensor: Tensor) -> tuple[int, ...]:
    """The shape of an input whose last axis is time, with any dynamic size chosen."""
    is_open = tensor.open_shape[-1:] == (-1,)
    return (*tensor.shape[:-1], _OPEN_LENGTH) if is_open else tensor.shape


def _length(signature: Signature) -> int:
    """How many tokens a signature takes, which may be none."""
    for name, tensor in signature.inputs.items():
        role = _role(name, signature)
        if role in (*TOKENS, *POSITIONS) and tensor.shape:
            return _shape(tensor)[-1]
        if role in EMBEDDERS and len(tensor.shape) > 2:
            return tensor.shape[1]
    return 0


def _logits(step: Step) -> str:
    """The name of the output that has logits for each token, or else an empty one."""
    outputs = step.signature.outputs
    for name, tensor in outputs.items():
        has_rows = tensor.open_shape[-2:-1] in ((step.length,), (-1,)) or step.length == 1
        if step.length and has_rows and (name == LOGITS or len(outputs) == 1):
            return name
    return ""


def _preference(step: Step) -> tuple[bool, bool, int]:
    """Sorts first `decode`, then any signature for one token, and then the largest."""
    size = sum(tensor.size for tensor in step.signature.inputs.values())
    return step.signature.key != DECODE, step.length != 1, -size


def _shares_states(step: Step, decode: Step) -> bool:
    ours, theirs = step.signature.inputs, decode.signature.inputs
    shared = step.states.keys() & decode.states
    return all(ours[step.states[s][0]].shape == theirs[decode.states[s][0]].shape for s in shared)


def _the_input(name: str, step: Step) -> str:
    return f"the input {name!r} of its signature {step.signature.key!r}"


def _has_shapes(tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> bool:
    return all(name in tensors and tensors[name].shape == t.shape for name, t in wanted.items())


def _fits(role: str, tensor: Tensor, length: int) -> bool:
    if role in MASKS:
        return tensor.dtype in _HIDDEN and tensor.shape[-2:-1] == (length,)
    if role in (*TOKENS, *POSITIONS, *PADDING_MASKS):
        return _shape(tensor)[-1:] == (length,)
    return role != PARAMETERS or tensor.size >= 3


def _cache_lengths(step: Step) -> Iterator[int]:
    """How many positions each cache holds: its size on the axis where its update is shorter."""
    for tensor in step.signature.outputs.values():
        if (op := tensor.producer) and op.kind == "DYNAMIC_UPDATE_SLICE":
            update = op.operands[1].shape
            yield from (n for n, m in zip(tensor.shape, update, strict=False) if n != m)
