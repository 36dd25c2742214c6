"""Reads and writes .tflite, .litertlm and .task files. No other code knows flatbuffers."""

from ptq.formats.reader import OPERATOR_NAMES, read_model
from ptq.formats.writer import ModelFile, model_bytes, model_size, save_model

__all__ = ["OPERATOR_NAMES", "ModelFile", "model_bytes", "model_size", "read_model", "save_model"]
