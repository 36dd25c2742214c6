"""Writes a chat as LiteRT-LM would give it to a bundle's model."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ptq.data.text import Message, spoken
from ptq.formats.litertlm import Bundle
from ptq.language.calls import llm_metadata
from ptq.text import printable

_AFFIXES = {"system": "system", "assistant": "model"}
"""A role's field in the metadata's `prompt_templates`. Any other role speaks as the user."""
_log = logging.getLogger(__name__)


class ChatTemplate:
    """The bundle's Jinja template, or its prefixes and suffixes. Without either, plain words."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._has_warned = bundle, False

    def __call__(self, messages: Sequence[Message]) -> str:
        if not self._bundle.is_archive:
            return spoken(messages)
        if self._metadata.jinja_prompt_template:
            try:
                return self._rendered(messages)
            except Exception as error:  # A template is a program, and may raise anything.
                if not self._has_warned:
                    note = f"Chats that the bundle's template fails on go without it: {error}"
                    _log.warning(printable(note[:300]))
                self._has_warned = True
        if not self._metadata.prompt_templates.ByteSize():
            return spoken(messages)
        parts = []
        for role, content in messages:
            affixes = getattr(self._metadata.prompt_templates, _AFFIXES.get(role, "user"))
            parts += [affixes.prefix, content, affixes.suffix]
        return "".join(parts)

    def _rendered(self, messages: Sequence[Message]) -> str:
        # Each passage gets the start token anyway.
        tokens = {"bos_token": "", "eos_token": ""}
        turns = [message._asdict() for message in messages]
        text: str = self._jinja.render(messages=turns, add_generation_prompt=False, **tokens)
        if not all(message.content.strip() in text for message in messages[-1:]):
            raise ValueError("it leaves out what is said")
        return text

    @cached_property
    def _metadata(self) -> Any:
        return llm_metadata(self._bundle)

    @cached_property
    def _jinja(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        return environment.from_string(self._metadata.jinja_prompt_template)
