"""Moves operators off the kernels that a target calls slow, where float is as small and faster."""

from collections.abc import Collection

from ptq.graph import DType
from ptq.ops import FLOAT_PRECISION, Precision
from ptq.ops.limits import Status
from ptq.planning.choices import Choice, Chooser
from ptq.planning.job import Job


def avoid_slow_kernels(choices: Collection[Choice], chooser: Chooser, job: Job) -> None:
    if job.recipe.strict or not job.target.slow:
        return
    ways = {choice: way for choice in choices if (way := _faster(choice, chooser))}
    # Integer inputs or outputs are for machines without float.
    wants_integers = job.wants_integers or job.inputs.is_integer or job.outputs.is_integer
    leaves_no_integers = all(choice in ways for choice in choices if choice.is_static)
    for choice, way in ways.items():
        if not (choice.is_static and (wants_integers or leaves_no_integers)):
            choice.is_for_speed = not choice.reasons
            choice.reasons = [*choice.reasons, job.target.check(choice.op, choice.got).why]
            choice.got = way
            if way.weights:
                chooser.keep_if_smaller(choice)


def _faster(choice: Choice, chooser: Chooser) -> Precision | None:
    """The same weights with float compute. int16 is slow throughout, and asked for knowingly."""
    op, got, target = choice.op, choice.got, chooser.target
    if got.mode == "dynamic":
        way = got._replace(mode="weight_only")
    elif got.activations is DType.INT8 and not got.weights:
        way = FLOAT_PRECISION
    else:
        return None
    if choice.settings.is_named or target.check(op, got).status is not Status.SLOW:
        return None
    is_fast = chooser.against(choice, way) is None and target.check(op, way).status is Status.FAST
    return way if is_fast else None
