"""`validate --layers` for a language model: ranks its matrices by sensitivity."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ptq.analysis.roles import find_roles
from ptq.calibration import Calibrator
from ptq.errors import RecipeError
from ptq.formats.litertlm import Bundle
from ptq.graph import DType, Model, Operator
from ptq.language.corpus import Corpus
from ptq.models import FloatModels
from ptq.ops import Granularity, precision_of
from ptq.passes import PassManager
from ptq.planning.job import Job
from ptq.recipe.loading import built_in, load_recipe
from ptq.reports.validation import Matrices, MatrixError
from ptq.tuning.matrices import MatrixProber, is_reached_by_text
from ptq.tuning.twins import Twins, stored_weights, twins_of, weight_error

_UNLIKE = 0.5
"""Even two bits leave far less relative error than this."""


def analyze_matrices(corpus: Corpus, quantized: Bundle) -> Matrices:
    """The divergence that each matrix of the quantized bundle causes, alone in the float one."""
    originals = FloatModels(corpus.bundle)
    models, twins, unmatched = {}, {}, []
    for section in corpus.bundle.models:
        other = quantized.find(section.kind, section.name)
        if other and section in originals and is_reached_by_text(corpus, section):
            theirs = quantized.model(other)
            models[section] = _nearest(originals[section], theirs)
            found = twins_of(models[section], theirs)
            twins[section] = _comparable(found)
            unmatched += [op.number for op in found if op not in twins[section]]
    main = models[corpus.bundle.main]
    decode = set(main.entries[corpus.calls.decode.entry].subgraph.operators)
    prober = MatrixProber(corpus, main, with_kernels=True)
    divergences, matrices = prober.measure(models, twins), []
    for section, pairs in twins.items():
        roles = {op.number: role for op, role in find_roles(originals[section]).items()}
        sharers: dict[object, list[Operator]] = defaultdict(list)
        for op, twin in pairs.items():
            sharers[stored_weights(twin).tensor.buffer].append(op)
        for ops in sharers.values():
            if probed := [op for op in ops if op in divergences]:
                op = max(ops, key=lambda op: (op in decode, op.number))
                tensor = stored_weights(pairs[op]).tensor
                stored = filter(None, [tensor, tensor.block_scales])
                matrices.append(
                    MatrixError(
                        section=section.name,
                        index=op.number,
                        indices=sorted({each.number for each in ops}),
                        type=op.kind,
                        name=op.name,
                        role=roles.get(op.number),
                        shape=tensor.shape,
                        precision=str(precision_of(pairs[op])),
                        bytes=sum(each.dtype.nbytes(each.size) for each in stored),
                        kl=sum(map(divergences.__getitem__, probed)),
                    )
                )
    ranked = sorted(matrices, key=lambda matrix: -matrix.kl)
    return Matrices(tokens=prober.tokens, operators=ranked, unmatched=unmatched)


def _nearest(original: Model, quantized: Model) -> Model:
    """The float model after those passes that bring its weights nearest to the quantized ones."""

    def distance(model: Model) -> float:
        errors = [weight_error(*pair) for pair in twins_of(model, quantized).items()]
        return float(np.mean(np.minimum(errors or [1], 1)))

    return min(dict.fromkeys(_prepared(original, twins_of(original, quantized))), key=distance)


def _prepared(model: Model, twins: Twins) -> Iterator[Model]:
    """The model after each pass of each built-in recipe, under rules that give such twins."""
    numbers = defaultdict(list)
    for op, twin in twins.items():
        numbers[precision_of(twin)].append(op.number)
    rules = [
        {"select": {"index": own}, "mode": mode, "weights": _weights_keys(dtype, granularity)}
        for (mode, dtype, granularity, _), own in numbers.items()
        if dtype
    ]
    lists = [tuple(load_recipe(name).prepare) for name in built_in("recipe")]
    passes = PassManager(model, Calibrator(), is_dry=True)
    yield model
    with suppress(RecipeError):  # Another tool may have used a type that no rule can name.
        job = Job.checked(load_recipe({"rules": rules}), model)
        for steps in dict.fromkeys(each[:n] for each in lists for n in range(len(each) + 1)):
            yield passes.prepared(steps, job, ()).model


def _weights_keys(dtype: DType, granularity: Granularity | None) -> dict[str, object]:
    return {"dtype": dtype.value} | ({"granularity": granularity} if granularity else {})


def _comparable(twins: Twins) -> Twins:
    """Leaves out the matrices that were changed by some other means than rounding.

    One that is far off, among many that are not, is a fault that the ranking should show, unless
    it reads another input.
    """
    unlike = {op for op, twin in twins.items() if weight_error(op, twin) > _UNLIKE}
    if 2 * len(unlike) < len(twins):
        unlike = {op for op in unlike if op.operands[0].name != twins[op].operands[0].name}
    return {op: twin for op, twin in twins.items() if op not in unlike}
