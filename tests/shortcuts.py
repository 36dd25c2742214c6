"""Quantizes models and looks into the results."""

from ptq import Quantizer
from ptq.formats import read_model


def quantized(model, recipe, data=None, **settings):
    """The result, without the check that tests make for themselves."""
    return Quantizer(model).quantize(recipe, data, check=False, **settings)


def extended(base, *rules, **keys):
    return {"extends": base, "rules": list(rules), **keys}


def operators(result, kind=None):
    found = read_model(result.to_bytes()).operators
    return [op for op in found if kind in (None, op.kind)]


def kinds(result):
    return [op.kind for op in operators(result)]


def reasons(result):
    """Why operators did not get what was asked, by their type."""
    return {op.type: "; ".join(op.reasons) for op in result.report.operators if op.reasons}
