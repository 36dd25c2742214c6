"""Solves the form of every activation, for groups of tensors that share one, over all subgraphs.

What an operator writes is in its group for certain. What it reads joins that group wherever one
form serves both well; where none does, the transformer puts a conversion between them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from math import inf

from ptq.analysis.aliases import Aliases, UnionFind
from ptq.analysis.bounds import EVERYTHING, clamp_of, cut
from ptq.graph import DType, Form, Operator, Tensor
from ptq.graph.calls import CALLS
from ptq.ops import bias_of, data_inputs, data_outputs, spec_of
from ptq.ops.precision import MOST_QUANTIZED_STEPS
from ptq.planning.algorithm import Layer
from ptq.planning.ranges import Limits, Ranges, form_for, read_domains, union
from ptq.planning.subgraphs import SubgraphBoundary
from ptq.targets import Target

_SHARING_LOSS = 2
"""How much coarser a form may get for its other users, to save a conversion."""
_INPUT_STEP_MARGIN = 64
_ROUNDS = 16
"""A raised scale can raise others, also of earlier operators that share its group."""

IntegerTypes = dict[Tensor, DType]


@dataclass(frozen=True)
class ScaleGroup:
    """What some tensors that share one form require of it."""

    dtype: DType
    limits: Limits = (0, 0)
    """The real values that it must hold."""
    symmetric: bool = False
    least_step: float = 0
    pinned: Form | None = None
    """The form that a kernel or the recipe dictates."""
    coarsest_step: float = inf
    """Beyond this, sharing a form costs its readers more than a conversion would."""

    @cached_property
    def form(self) -> Form:
        return self.pinned or form_for(self.limits, self.dtype, self.least_step, self.symmetric)

    def united(self, other: ScaleGroup) -> ScaleGroup:
        return ScaleGroup(
            self.dtype,
            union(self.limits, other.limits),
            self.symmetric or other.symmetric,
            max(self.least_step, other.least_step),
            self.pinned or other.pinned,
            min(self.coarsest_step, other.coarsest_step),
        )

    def is_served_by(self, form: Form) -> bool:
        (low, high), step = form.span, form.step
        return (
            self.pinned in (None, form)
            and (self.pinned is not None or low - step <= self.limits[0])
            and (self.pinned is not None or self.limits[1] <= high + step)
            and not (self.symmetric and form.zero)
            and self.least_step * 0.999 <= step <= self.coarsest_step
        )

    def tolerating(self, loss: float) -> ScaleGroup:
        """The same group, which may become at most `loss` times as coarse as it is now."""
        return replace(self, coarsest_step=min(self.coarsest_step, loss * self.form.step))


@dataclass
class Scales:
    """The solver. After `solve`, it gives the form of each activation."""

    layers: dict[Operator, Layer]
    """The static layers, in the order in which they run."""
    target: Target
    aliases: Aliases
    ranges: Ranges
    masks: Collection[Tensor]
    calibrated: Callable[[Tensor, Layer], Limits]
    """An activation's range by the method of the layer's algorithm."""
    outputs: Collection[Tensor]
    _sharing: UnionFind[Hashable] = field(default_factory=UnionFind)
    """Its members are tensors in one type, operators that share a scale, boundaries and state."""
    _groups: dict[Hashable, ScaleGroup] = field(default_factory=dict)
    _states: dict[tuple[Tensor, DType], Hashable] = field(default_factory=dict)

    def solve(
        self, inputs: IntegerTypes, outputs: IntegerTypes, boundaries: Collection[SubgraphBoundary]
    ) -> None:
        """Forms the groups. `inputs` and `outputs` are the model's, with their signed types."""
        shared = [op for op in self.layers if self.target.shares_scale(op)]
        for op in shared:
            self._add_operator(op)
        for accesses in self.aliases.variables.values():
            for op in (static := [op for op in accesses if op in self.layers]):
                self._unite(static[0], op)
        self._add_states(inputs, outputs)
        for each in boundaries:
            self._add_carrier(each, self._read_by(each), each.copies)
        joins = [op for op in shared if not self._only_moves(op)]
        for op in shared:
            if self._only_moves(op):
                self._join_move(op)
        self._center_inputs()
        self._raise_steps()
        for (tensor, dtype), state in self._states.items():
            # Values that came in as state have its steps already.
            is_carried = any(
                self._states.get((t, dtype)) == state for t in self.aliases.sources([tensor])[1:]
            )
            is_sole_use = is_carried or not tensor.readers
            self._try(state, self._member(tensor, dtype), is_sole_use=is_sole_use)
        for each in boundaries:
            for tensor in (tensor for tensor in each.sources if not tensor.is_constant):
                is_sole_use = all(op.kind in CALLS for op in tensor.readers)
                self._try(each, self._member(tensor, each.dtype), is_sole_use=is_sole_use)
        for op in joins:
            self._set(op, self._group(op).tolerating(_SHARING_LOSS))
        for op in reversed(joins):
            for tensor in self._real_inputs(op):
                is_sole_use = tensor.readers == [op] and tensor not in self.outputs
                if not tensor.is_constant:
                    self._try(
                        op, self._member(tensor, self._dtype(op), op), is_sole_use=is_sole_use
                    )
        if joins or boundaries or self._states:
            self._raise_steps()

    def of_io(self, tensor: Tensor, dtype: DType) -> Form:
        """The form of an input or output of the model."""
        return self._group(self._states.get((tensor, dtype)) or self._member(tensor, dtype)).form

    def of_boundary(self, boundary: SubgraphBoundary) -> Form:
        return self._group(boundary).form

    def reads(self, op: Operator) -> dict[int, Form]:
        """The form in which a static operator reads each data input, by position."""
        dtype, spec, layer = self._dtype(op), spec_of(op), self.layers[op]
        if self.target.shares_scale(op):
            tables = [weights.position for weights in layer.weights]
            return dict.fromkeys([*data_inputs(op), *tables], self._group(op).form)
        least = _INPUT_STEP_MARGIN * spec.fatal_input_step / abs(op.option("beta") or 1)
        forms = {
            at: self._group(self._member(t, DType.INT8 if at == spec.always_int8 else dtype, op))
            for at, t in data_inputs(op).items()
        }
        centered = self._symmetric_inputs(op)
        return {
            at: _at_least(_centered(group.form) if at in centered else group.form, least)
            for at, group in forms.items()
        }

    def written(self, op: Operator) -> Form:
        """The form of a static operator's results."""
        if self.target.shares_scale(op):
            return self._group(op).form
        form = self._group(self._member(op.outputs[0], self._dtype(op), op)).form
        return _at_least(form, self._least_output_step(op))

    def _dtype(self, op: Operator) -> DType:
        dtype = self.layers[op].precision.activations
        assert dtype is not None
        return dtype

    def _is_symmetric(self, op: Operator | None) -> bool:
        """Whether it is a static operator whose rule asks for zero points of 0."""
        return op in self.layers and self.layers[op].settings.activations.symmetric

    def _symmetric_inputs(self, op: Operator) -> list[int]:
        """The positions of the inputs whose zero point must be 0, by the rule or for the kernel."""
        for_kernel = self.target.symmetric_input(op, self.layers[op].precision)
        return [at for at in data_inputs(op) if at == for_kernel or self._is_symmetric(op)]

    def _group(self, member: Hashable) -> ScaleGroup:
        return self._groups[self._sharing.find(member)]

    def _set(self, member: Hashable, group: ScaleGroup) -> None:
        self._groups[self._sharing.find(member)] = group

    def _unite(self, kept: Hashable, other: Hashable) -> None:
        group = self._group(kept).united(self._group(other))
        self._sharing.unite(kept, other)
        self._set(kept, group)

    def _try(self, kept: Hashable, other: Hashable, *, is_sole_use: bool) -> None:
        """Unites two groups if one form serves both."""
        ours, theirs = self._group(kept), self._group(other)
        theirs = theirs if is_sole_use else theirs.tolerating(_SHARING_LOSS)
        group = ours.united(theirs)
        if ours.is_served_by(group.form) and theirs.is_served_by(group.form):
            self._sharing.unite(kept, other)
            self._set(kept, group)

    def _member(self, tensor: Tensor, dtype: DType, reader: Operator | None = None) -> Hashable:
        """A tensor in one type. Unless a shared scale writes it, it starts as a group of one."""
        if self._sharing.find(member := (tensor, dtype)) not in self._groups:
            users = (tensor.producer, reader, *tensor.readers)
            # A method of choosing ranges is meant for one width.
            user = next(
                (op for op in users if op in self.layers and self._dtype(op) is dtype), None
            )
            # The zero point of an input that takes raw pixels is their mean.
            is_pixels = tensor in self.ranges.covered and tensor in self.ranges.stated
            symmetric = not is_pixels and any(map(self._is_symmetric, users))
            group = ScaleGroup(
                dtype, self._limits(tensor, user), symmetric, self._convertible([tensor])
            )
            if user and user is tensor.producer and (fixed := spec_of(user).fixed.get(dtype)):
                group = replace(group, pinned=fixed, symmetric=False)
            elif tensor in self.ranges.stated:
                prequantized = self.ranges.prequantized([tensor], dtype)
                group = replace(group, pinned=prequantized).tolerating(1)
            self._groups[member] = group
        return member

    def _limits(self, tensor: Tensor, user: Operator | None) -> Limits:
        if user is None or tensor.is_constant or tensor in self.ranges.stated:
            seen = self.ranges.of(tensor)
            assert seen is not None
            return seen.limits
        limits = self.ranges.widened(tensor, self.calibrated(tensor, self.layers[user]))
        # No levels are spent on what a RELU or the like is about to discard.
        return cut(limits, self._domains.get(tensor, EVERYTHING)) if tensor.producer else limits

    def _convertible(self, tensors: list[Tensor]) -> float:
        """The least scale at which the floats among them saturate, where a range is cut."""
        floats = (
            t
            for t in tensors
            if t.producer not in self.layers and not (t.is_constant or t in self.masks)
        )
        seen = filter(None, map(self.ranges.of, floats))
        return max((each.limits[1] / MOST_QUANTIZED_STEPS for each in seen), default=0)

    @cached_property
    def _domains(self) -> dict[Tensor, Limits]:
        return read_domains(
            {op: self._dtype(op) for op in self.layers}, self.outputs, chain(*self.aliases.slots)
        )

    def _real_inputs(self, op: Operator) -> list[Tensor]:
        """The inputs that a shared form must hold. Masks, and bounds of a clamp, saturate."""
        inputs, is_clamp = dict.fromkeys(data_inputs(op).values()), spec_of(op).keeps
        return [t for t in inputs if t not in self.masks and not (is_clamp and t.is_constant)]

    def _only_moves(self, op: Operator) -> bool:
        """Whether it takes the form of its one input, whatever that is."""
        inputs, spec = list(data_inputs(op).values()), spec_of(op)
        is_free = not spec.symmetric and not self.ranges.stated_for(data_outputs(op))
        has_result = op.kind != "ASSIGN_VARIABLE"
        if not (is_free and has_result and len(inputs) == 1) or inputs[0].is_constant:
            return False
        # Nothing is cut off an input of the model, but the conversion before a clamp can do that.
        return inputs[0].producer is not None or clamp_of(op) == EVERYTHING

    def _add_operator(self, op: Operator) -> None:
        dtype, layer, spec = self._dtype(op), self.layers[op], spec_of(op)
        # A move has the form of its input, so that no conversion follows a kernel's fixed form.
        symmetric = spec.symmetric or (self._is_symmetric(op) and not self._only_moves(op))
        group, outputs = ScaleGroup(dtype, symmetric=symmetric), data_outputs(op)
        if layer.weights:
            low, high = self.ranges.constants.extremes(
                layer.weights[0].tensor, layer.weights[0].axis
            )
            form = form_for((float(low.min()), float(high.max())), dtype, symmetric=True)
            group = replace(
                group, pinned=self.ranges.prequantized([layer.weights[0].tensor], dtype) or form
            )
        elif stated := self.ranges.stated_for(outputs):
            prequantized = self.ranges.prequantized(outputs, dtype)
            group = replace(group, limits=union(*stated), pinned=prequantized).tolerating(1)
        elif not self._only_moves(op):
            held = [cut(self._limits(t, op), clamp_of(op)) for t in self._real_inputs(op)]
            if spec.symmetric or not held or len(held) < len(data_inputs(op)):
                # Sums of stored values wrap around instead of saturating, so nothing is cut.
                user = None if spec.mixes else op
                held += [self._limits(t, user) for t in outputs if t not in self.masks]
            least = self._convertible(self._real_inputs(op))
            group = replace(group, limits=union(*held), least_step=least)
        self._groups[op] = group
        for tensor in outputs:
            self._sharing.unite(op, (tensor, dtype))

    def _join_move(self, op: Operator) -> None:
        [tensor], dtype = data_inputs(op).values(), self._dtype(op)
        source = tensor.producer
        if tensor in self.masks and not (source in self.layers and self._dtype(source) is dtype):
            # It is converted here, and saturates in the form of the real values around it.
            real = [self._limits(t, op) for t in data_outputs(op) if t not in self.masks]
            if real:
                self._set(op, replace(self._group(op), limits=union(*real)))
                return
        self._unite(self._member(tensor, dtype, op), op)

    def _add_states(self, inputs: IntegerTypes, outputs: IntegerTypes) -> None:
        for number, tensors in enumerate(self.aliases.states):
            types = {side[t] for side in (inputs, outputs) for t in tensors if t in side}
            if len(types) != 1 or not all(t in inputs or t in outputs for t in tensors):
                continue
            [dtype], state = types, ("state", number)
            limits = self.ranges.stated_for(tensors) or [self._limits(t, None) for t in tensors]
            users = (op for t in tensors for op in (t.producer, *t.readers))
            group = ScaleGroup(dtype, union(*limits), any(map(self._is_symmetric, users)))
            self._add_carrier(state, group, [t for t in tensors if t in inputs])
            self._states |= {(tensor, dtype): state for tensor in tensors}

    def _read_by(self, boundary: SubgraphBoundary) -> ScaleGroup:
        """The group for the values that are read beyond a subgraph boundary."""
        read = [t for t in boundary.copies if t.readers or t in self.outputs] or boundary.copies
        limits = [cut(self._limits(t, None), self._domains.get(t, EVERYTHING)) for t in read]
        symmetric = any(self._is_symmetric(op) for t in read for op in (t.producer, *t.readers))
        return ScaleGroup(
            boundary.dtype, union(*limits), symmetric, self._convertible(boundary.sources)
        )

    def _add_carrier(self, carrier: Hashable, group: ScaleGroup, given: list[Tensor]) -> None:
        """Adds a state or a boundary, whose form the `given` tensors have too."""
        self._groups[carrier] = group.tolerating(_SHARING_LOSS)
        for tensor in given:
            self._sharing.unite(carrier, (tensor, group.dtype))

    def _center_inputs(self) -> None:
        """Makes inputs symmetric for kernels that need it. For a pinned form, `reads` converts."""
        for op, layer in self.layers.items():
            position = self.target.symmetric_input(op, layer.precision)
            if position is not None and (tensor := data_inputs(op).get(position)):
                group = self._group(member := self._member(tensor, self._dtype(op), op))
                if (centered := replace(group, symmetric=True)).is_served_by(centered.form):
                    self._set(member, centered)

    def _raise_steps(self) -> None:
        rescaling = [op for op in self.layers if not self.target.shares_scale(op)]
        for _ in range(_ROUNDS):
            is_settled = True
            for op in rescaling:
                member = self._member(op.outputs[0], self._dtype(op), op)
                least, group = self._least_output_step(op), self._group(member)
                if least > group.least_step:
                    is_settled &= group.pinned is not None or least <= group.form.step * 1.001
                    self._set(member, replace(group, least_step=least))
            if is_settled:
                return

    def _least_output_step(self, op: Operator) -> float:
        layer, multiplier = self.layers[op], spec_of(op).multiplier
        if multiplier is None:
            return 0
        steps, constants, least = (
            [f.step for f in self.reads(op).values()],
            self.ranges.constants,
            0.0,
        )
        if dtype := layer.precision.weights:
            [weights] = layer.weights
            steps.append(constants.peak(weights.tensor, weights.axis) / dtype.limits[1])
            if bias := bias_of(op):
                least = constants.range(bias).peak / 2**30
        return max(multiplier.of(steps), least) / multiplier.safe


def _centered(form: Form) -> Form:
    return form_for(form.span, form.dtype, symmetric=True) if form.zero else form


def _at_least(form: Form, step: float) -> Form:
    if form.step * 1.002 >= step:
        return form
    return form_for(form.span, form.dtype, step, symmetric=not form.zero)
