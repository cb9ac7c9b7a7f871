"""Zip archives that are written sequentially, with checksums that cover every byte.

The archive's own CRCs cover the members' data. One more CRC, in the JSON of the archive's comment, covers the
rest: the headers, the central directory and that JSON itself.
"""

import json
import os
import re
import struct
import sys
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Callable
from typing import IO, Any

from .atomic import ByteChunk

LOCAL_HEADER_SIGNATURE = b"PK\3\4"
CENTRAL_DIRECTORY_SIGNATURE = b"PK\1\2"
END_SIGNATURE = b"PK\5\6"
END_RECORD_BYTES = 22  # without the comment that follows it
MAX_DESCRIPTOR_BYTES = 24  # the bytes after a member's data


def get_data_offset(file: IO[bytes], info: zipfile.ZipInfo) -> int:
    """Return the offset of a member's data, which follows its 30-byte header, name and extra field."""
    file.seek(info.header_offset + 26)
    lengths: tuple[int, int] = struct.unpack("<HH", file.read(4))
    return info.header_offset + 30 + sum(lengths)


def encode_trailer(fields: dict[str, object]) -> bytes:
    """Encode the last bytes of an archive: the comment's length, then `fields` as a JSON comment."""
    comment = json.dumps(fields).encode()
    return struct.pack("<H", len(comment)) + comment


def write_archive(
    dump: Callable[[Any], object], append: Callable[[ByteChunk], object], fields: dict[str, object]
) -> int:
    """Call `dump(file)` to write a zip archive, and pass the archive's bytes to `append` in order.

    The archive's comment is set to `fields` plus a CRC, as JSON.

    Returns:
        The CRC of the archive's structure and of `fields`.
    """
    stream = _SequentialStream(append)
    active_error = sys.exc_info()[1]
    try:
        dump(stream)
    except Exception as error:  # after Ctrl-C, zipfile and torch raise their own errors during cleanup
        if error.__context__ is active_error or isinstance(error.__context__, Exception | None):
            raise
        raise error.__context__ from None
    crc = _compute_structure_crc(zipfile.ZipFile(stream.sparse_archive), fields)
    append(
        stream.central_directory[:-2] + encode_trailer(fields | {"crc": crc})
    )  # replaces the empty comment
    return crc


def is_intact(file: IO[bytes]) -> bool:
    """Return whether `file` is a zip archive that matches its members' CRCs and any CRC in its comment."""
    try:
        archive = zipfile.ZipFile(file)
        file.seek(-END_RECORD_BYTES - len(archive.comment), os.SEEK_END)
        if file.read(len(END_SIGNATURE)) != END_SIGNATURE:  # zipfile ignores any bytes after the comment
            return False
        fields = json.loads(archive.comment or "{}")
        return (
            not fields or fields["crc"] == _compute_structure_crc(archive, fields)
        ) and archive.testzip() is None
    except Exception:  # zipfile raises many error types on a corrupt header
        return False


def ends_without_metadata(tail: bytes) -> bool:
    """Return whether `tail` is the end of a complete zip archive whose comment is empty or only a CRC."""
    return re.search(rb'PK\x05\x06.{16}(\x00\x00|.\x00\{"crc": \d+\})\Z', tail, re.DOTALL) is not None


def _compute_structure_crc(archive: zipfile.ZipFile, fields: dict[str, object]) -> int:
    """Compute the CRC of `fields` and of every byte outside the members' data and the comment."""
    file: Any = archive.fp
    spans = [(get_data_offset(file, info), info.compress_size) for info in archive.infolist()]
    end = file.seek(0, os.SEEK_END) - len(archive.comment) - 2
    crc = zlib.crc32(json.dumps(fields | {"crc": 0}).encode())
    position = 0
    for start, size in [*spans, (end, 0)]:
        file.seek(position)
        crc = zlib.crc32(file.read(start - position), crc)
        position = start + size
    return crc


class _SequentialStream:
    """A write-only file that forwards its data and records the archive's structure.

    It cannot seek, since some mounts allow neither seeking nor reading in a file that is being written.
    """

    def __init__(self, append: Callable[[ByteChunk], object]) -> None:
        self._append = append
        self._header_end = 0
        self.sparse_archive = _SparseArchive()
        self.central_directory = bytearray()  # buffered until the archive's comment is known

    def write(self, data: ByteChunk) -> int:
        """Pass `data` to `append`, or buffer it if it is in the central directory. Return its size.

        Bytes that are not a member's data are also recorded in `sparse_archive`, to be checksummed.
        """
        view = memoryview(data).cast("B") if memoryview(data).nbytes else memoryview(b"")
        start = self.sparse_archive.size
        if view[:4] == LOCAL_HEADER_SIGNATURE and len(view) >= 30:
            self._header_end = start + 30 + sum(struct.unpack("<HH", view[26:30]))
        if self.central_directory or view[:4] == CENTRAL_DIRECTORY_SIGNATURE:
            self.central_directory += view
        else:
            self._append(view)
        is_structure = self.central_directory or start < self._header_end or len(view) <= MAX_DESCRIPTOR_BYTES
        self.sparse_archive.extend(view, should_store=bool(is_structure))
        return len(view)

    def flush(self) -> None:
        """Do nothing. Zip writers require this method of a file."""


class _SparseArchive:
    """A readable in-memory copy of an archive, with holes instead of its members' data."""

    def __init__(self) -> None:
        self._chunk_offsets = [0]
        self._chunks = [bytearray()]
        self._position = self.size = 0

    def extend(self, data: memoryview, should_store: bool) -> None:
        """Append `data` if `should_store` is True, or else a hole of the same size."""
        self.size += len(data)
        if should_store:
            self._chunks[-1] += data
        else:
            self._chunk_offsets.append(self.size)
            self._chunks.append(bytearray())

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, count: int | None = None) -> bytes:
        """Return the next `count` bytes, by default all. Raise `EOFError` if they overlap a hole."""
        count = self.size - self._position if count is None else count
        chunk_index = bisect_right(self._chunk_offsets, self._position) - 1
        start = self._position - self._chunk_offsets[chunk_index]
        data = bytes(self._chunks[chunk_index][start : start + count])
        if self.seek(count, os.SEEK_CUR) <= self.size and len(data) < count:
            raise EOFError("cannot checksum the archive: dump() wrote its headers in unexpected chunks")
        return data
