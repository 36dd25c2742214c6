"""Drops from a model what its target does not read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ptq.errors import ModelError
from ptq.firmware.footprint import is_compiled
from ptq.firmware.lifetimes import OFFLINE_PLAN
from ptq.graph import Model, Subgraph
from ptq.graph.calls import callees_of, keep_subgraphs
from ptq.targets import Target
from ptq.targets.legality import Finding

_COMPRESSED = "COMPRESSION_METADATA"


def stripped(model: Model, target: Target) -> Model:
    """A copy without what the target does not read. Zero points are cut only in writing."""
    if target.compiler and not is_compiled(model):
        raise ModelError(
            f"{target.compiler} has to read the model before it is stripped; "
            f"compile it first, and export {target.compiler}'s output"
        )
    model = rewritable(model).copy()
    if not is_compiled(model):  # An offline plan knows tensors by their places.
        for graph in model.subgraphs:
            _drop_unused(graph)
    if "names" in target.unread:
        _drop_names(model, keeps_ends="signatures" not in target.unread)
    if "signatures" in target.unread:
        drop_signatures(model)
    if "metadata" in target.unread:
        _drop_metadata(model)
    return model


def rewritable(model: Model) -> Model:
    """Refuses a model that would lose something if it were written anew."""
    if model.unknown_tables:
        raise ModelError(
            f"the model has fields from a newer schema, in {', '.join(model.unknown_tables)}, "
            "which would be lost; upgrade ptq and ai-edge-litert, or leave out --strip"
        )
    if _COMPRESSED in dict(model.metadata):
        raise ModelError(
            "the model has compressed weights, which would be lost; "
            "strip it before it is compressed, or leave out --strip"
        )
    return model


def has_short_zero_points(model: Model) -> bool:
    """Of a model that was read from a file. LiteRT refuses to load one that has."""
    forms = (tensor.form for graph in model.subgraphs for tensor in graph.tensors)
    return any(form.axis is not None and form.zero_point.size == 1 for form in forms)


def misread_zero_points(model: Model, target: Target) -> Iterator[Finding]:
    is_final = is_compiled(model) or not target.compiler
    if has_short_zero_points(model) and not ("zero_points" in target.unread and is_final):
        yield Finding(
            None,
            "it was stripped for TFLite Micro, with one zero point for all channels; "
            "`ptq export --strip --target litert` restores them",
        )


def _drop_unused(graph: Subgraph) -> None:
    """The others keep their order, on which the plan of the arena depends."""
    used = set(replace(graph, tensors=[]).tensors)
    graph.tensors = [tensor for tensor in graph.tensors if tensor in used]


def _drop_names(model: Model, *, keeps_ends: bool) -> None:
    """Callers of signatures may also know inputs and outputs by the names of their tensors."""
    called = [model.subgraphs[0], *(entry.subgraph for entry in model.signatures)]
    ends = {t for g in called for t in g.inputs + g.outputs if keeps_ends}
    model.description = ""
    for graph in model.subgraphs:
        graph.name = ""
        for tensor in set(graph.tensors) - ends:
            tensor.name = ""


def drop_signatures(model: Model) -> None:
    """Also drops the subgraphs that the first does not reach, and sizes that are left open."""
    model.signatures = []
    if not is_compiled(model):
        keep_subgraphs(model, sorted({0, *callees_of(model, model.subgraphs[0].operators)}))
    for graph in model.subgraphs:
        for tensor in graph.tensors:
            tensor.shape_signature, tensor.has_rank = None, False


def _drop_metadata(model: Model) -> None:
    model.metadata = [entry for entry in model.metadata if entry[0] == OFFLINE_PLAN]
    model.archive = b""
    for graph in model.subgraphs:
        graph.debug_metadata_index = -1
        for op in graph.operators:
            op.opaque = {k: v for k, v in op.opaque.items() if k != "debug_metadata_index"}
