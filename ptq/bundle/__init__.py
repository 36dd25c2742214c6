"""LiteRT-LM's container, the .litertlm file: models, a tokenizer and metadata, in sections."""

from ptq.bundle.reader import EXTRA, MODEL, Bundle, Section, is_bundle, read_bundle, short_name
from ptq.bundle.writer import BundleFile

__all__ = [
    "EXTRA",
    "MODEL",
    "Bundle",
    "BundleFile",
    "Section",
    "is_bundle",
    "read_bundle",
    "short_name",
]
