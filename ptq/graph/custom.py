"""The options of custom operators."""

import struct
from typing import Any

from flatbuffers import flexbuffers

from ptq.graph.model import Operator


def custom_options(op: Operator) -> dict[str, Any]:
    """Empty unless they are a flexbuffer map, as those of LiteRT's own custom operators are."""
    try:
        root = flexbuffers.GetRoot(bytes(op.opaque.get("custom_options", b"")))
        return dict(root.AsMap.Value) if root.IsMap else {}
    except (ValueError, TypeError, LookupError, struct.error, RecursionError):
        return {}
