"""Applies a plan to a graph."""

from ptq.transform.metadata import refresh_metadata
from ptq.transform.transformer import transform

__all__ = ["refresh_metadata", "transform"]
