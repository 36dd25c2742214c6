"""What a bundle says about its language model."""

from typing import Any

from ptq.bundle import EXTRA, Bundle
from ptq.errors import ModelError
from ptq.extras import extra


def llm_metadata(bundle: Bundle) -> Any:
    return _message(bundle, "llm_metadata_pb2", "LlmMetadata")


def executor_metadata(bundle: Bundle) -> Any:
    return _message(bundle, "executor_metadata_pb2", "ExecutorMetadata").llm_executor_metadata


def _message(bundle: Bundle, module: str, name: str) -> Any:
    """An empty one, where the bundle has no such section."""
    message = getattr(extra(f"litert_lm_builder.runtime.proto.{module}", EXTRA), name)()
    if section := bundle.find(f"{name}Proto"):
        try:
            message.ParseFromString(bundle.content(section)[:])
        except extra("google.protobuf.message", EXTRA).DecodeError:
            raise ModelError(
                f"{bundle.label_of(section)} is damaged; export or download it again"
            ) from None
    return message
