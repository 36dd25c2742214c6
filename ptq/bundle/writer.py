"""Streams a bundle in which some models are replaced. All else stays, byte for byte."""

from __future__ import annotations

import struct
import uuid
import zlib
from collections.abc import Mapping
from typing import BinaryIO, cast

from ptq.bundle.reader import Bundle, Section
from ptq.graph import Model, ModelFile

ALIGNMENT = 16 << 10
"""The runtime maps each section on its own."""


class BundleFile:
    """A bundle as a file. Its size is known before any weight is rounded."""

    def __init__(self, bundle: Bundle, models: Mapping[Section, Model]) -> None:
        self._bundle = bundle
        self._files = {section: ModelFile(model) for section, model in models.items()}
        self._places: dict[Section, tuple[int, int]] = {}
        self.size = len(bundle.header)
        for section in bundle.sections:
            begin = self.size + -self.size % ALIGNMENT
            self.size = begin + self.size_of(section)
            self._places[section] = begin, self.size

    def size_of(self, section: Section) -> int:
        return self._files[section].size if section in self._files else section.nbytes

    def write(self, file: BinaryIO) -> None:
        summed = _Summed(file)
        for section, (begin, _) in self._places.items():
            file.write(bytes(begin - file.tell()))
            if section in self._files:
                self._files[section].write(cast(BinaryIO, summed))
            else:
                self._bundle.copy(section, file)
        file.seek(0)
        file.write(self._header(summed.checksum))
        file.seek(self.size)

    def _header(self, checksum: int) -> bytes:
        """The old one, changed in place, so that fields from a newer schema are kept."""
        header = bytearray(self._bundle.header)
        for section, place in self._places.items():
            for at, offset in zip(section.stated_at, place, strict=True):
                struct.pack_into("<Q", header, at, offset)
        # Other weights get another identity, and the same weights the same file.
        old = self._bundle.uuid
        new = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{old.hex()}/{checksum}")).encode()
        return bytes(header.replace(old, new) if len(old) == len(new) else header)


class _Summed:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.checksum = file, 0

    def write(self, data: bytes) -> int:
        self.checksum = zlib.crc32(data, self.checksum)
        return self._file.write(data)
