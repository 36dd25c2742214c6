"""Resource variables: nothing rescales them, so all their reads and writes share one form."""

from collections.abc import Iterable

from ptq.graph import Operator

_ACCESSES = ("READ_VARIABLE", "ASSIGN_VARIABLE")


def variable_groups(operators: Iterable[Operator]) -> dict[object, list[Operator]]:
    """The accesses of each variable. The key None holds those whose handle cannot be traced."""
    groups: dict[object, list[Operator]] = {}
    for op in operators:
        if op.kind in _ACCESSES and op.operands:
            source = op.operands[0].producer
            name = source.options if source and source.kind == "VAR_HANDLE" else None
            groups.setdefault(name, []).append(op)
    return groups
