"""TFRecord files, in which each record and its length have a checksum. They need `scripts`."""

import os
from collections.abc import Iterator
from typing import Self

from treefold.graph import gfile
from treefold.graph._core.checksums import checksum
from treefold.graph.errors import DataLossError

__all__ = ["TFRecordWriter", "tf_record_iterator"]


def framed(record: bytes) -> bytes:
    """Give a record as a file holds it."""
    length = len(record).to_bytes(8, "little")
    return length + checksum(length) + record + checksum(record)


class TFRecordWriter:
    """Writes records to a new, uncompressed file.

    Args:
        path: The file, which is replaced if it exists.

    Examples:
        >>> with tf.python_io.TFRecordWriter("records") as writer:
        ...     writer.write(b"one")
        >>> list(tf.python_io.tf_record_iterator("records"))
        [b'one']
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = gfile.Open(path, "wb")
        self.flush, self.close = self._file.flush, self._file.close

    def write(self, record: bytes) -> None:
        """Append a record."""
        self._file.write(framed(record))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def tf_record_iterator(path: str | os.PathLike[str]) -> Iterator[bytes]:
    """Read the records of an uncompressed file.

    Args:
        path: The file.

    Yields:
        Each record.

    Raises:
        tf.errors.DataLossError: A record is damaged or cut short.

    Examples:
        >>> tf.python_io.TFRecordWriter("records").close()
        >>> list(tf.python_io.tf_record_iterator("records"))
        []
    """
    with gfile.Open(path, "rb") as file:
        start = 0
        while length := file.read(8):
            is_whole = file.read(4) == checksum(length)
            record = file.read(int.from_bytes(length, "little")) if is_whole else b""
            if not is_whole or file.read(4) != checksum(record):
                raise DataLossError(f"{path} is damaged in the record at byte {start}")
            yield record
            start += len(record) + 16
