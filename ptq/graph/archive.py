"""The zip archive of labels and vocabularies that may be appended to a model."""

import io
import mmap
import zipfile
from typing import BinaryIO, cast

from ptq.errors import ModelError
from ptq.files import ARCHIVE_ERRORS

MAX_ARCHIVE_BYTES = 1 << 30
_END_RECORD = b"PK\x05\x06"
_END_RECORD_BYTES = 22
_END_RECORD_REACH = _END_RECORD_BYTES + 0xFFFF


def appended_archive(data: mmap.mmap | bytes) -> bytes:
    """The appended files as an archive that starts at offset 0; empty if there is none."""
    if _END_RECORD not in data[-_END_RECORD_REACH:]:
        return b""
    file = io.BytesIO(data) if isinstance(data, bytes) else cast(BinaryIO, _Seekable(data))
    try:
        source = zipfile.ZipFile(file)
        if sum(member.file_size for member in source.infolist()) <= MAX_ARCHIVE_BYTES:
            return _rewritten(source, 0)
    except ARCHIVE_ERRORS as error:
        if data[-_END_RECORD_BYTES:][:4] != _END_RECORD:  # The four bytes were part of weights.
            return b""
        raise ModelError(
            f"the files attached to the model are damaged ({error}); export or download it again"
        ) from None
    raise ModelError("the files attached to the model exceed 1 GiB; attach smaller ones")


def placed_at(archive: bytes, offset: int) -> bytes:
    """The archive as it must read at `offset` in a file: its directory holds file positions."""
    return _rewritten(zipfile.ZipFile(io.BytesIO(archive)), offset) if archive else b""


def _rewritten(source: zipfile.ZipFile, offset: int) -> bytes:
    file = _Shifted(offset)
    with zipfile.ZipFile(file, "w") as archive:
        for member in source.infolist():
            # Uncompressed, because runtimes map the members where they lie.
            archive.writestr(
                zipfile.ZipInfo(member.filename, member.date_time), source.read(member)
            )
    return file.getvalue()


class _Shifted(io.BytesIO):
    """The tail of a file whose first `offset` bytes are elsewhere."""

    def __init__(self, offset: int) -> None:
        super().__init__()
        self._offset = offset

    def tell(self) -> int:
        return super().tell() + self._offset

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        return (
            super().seek(position - self._offset * (whence == io.SEEK_SET), whence) + self._offset
        )


class _Seekable:
    """A mapped file with the one method of files that it lacks before Python 3.13."""

    def __init__(self, data: mmap.mmap) -> None:
        self.read, self.seek, self.tell = data.read, data.seek, data.tell

    def seekable(self) -> bool:
        return True
