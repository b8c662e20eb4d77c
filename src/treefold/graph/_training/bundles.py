"""Read TensorFlow's checkpoints, which it calls tensor bundles.

`<path>.index` is a LevelDB table from each tensor's name to a `BundleEntryProto`, which says where
its bytes are in the files `<path>.data-<shard>-of-<count>`. All that is read has a checksum.
"""

import glob
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from io import BytesIO
from pathlib import Path

import numpy as np
import torch

from treefold.graph._core.checksums import checksum
from treefold.graph._left_out import from_extra
from treefold.graph.errors import DataLossError, InvalidArgumentError

_MAGIC, _FOOTER_SIZE = bytes.fromhex("57fb808b247547db"), 48
_DTYPES = {1: "<f4", 2: "<f8", 3: "<i4", 4: "u1", 9: "<i8", 10: "?"}  # by TensorFlow's `DataType`


def index_of(path: str) -> Path:
    return Path(f"{path}.index")


def bundles_in(folder: Path) -> list[Path]:
    """Find the index files in a folder. Other programs' files of that suffix have no data files."""
    return [x for x in folder.glob("*.index") if any(folder.glob(f"{glob.escape(x.stem)}.data-*"))]


def listed_in(state: bytes) -> list[str]:
    """Read the paths in TensorFlow's file `checkpoint`, with the latest last. Others give none."""
    lines, path = state.removeprefix(BOM_UTF8), rb'\s*:\s*"((?:[^"\\]|\\.)*)"'
    latest = re.findall(rb"(?m)^\s*model_checkpoint_path" + path, lines)
    quoted = latest and re.findall(rb"(?m)^\s*all_model_checkpoint_paths" + path, lines) + latest
    return [x.decode("unicode_escape").encode("latin-1").decode() for x in quoted]


def _varint(stream: BytesIO) -> int:
    number = shift = 0
    while byte := stream.read(1):
        number, shift = number | (byte[0] & 0x7F) << shift, shift + 7
        if byte[0] < 0x80:
            return number
    raise ValueError("it ends within a number")


def _block(table: bytes, handle: BytesIO) -> Iterator[tuple[bytes, bytes]]:
    """Yield the keys and values of the block whose offset and size come next in `handle`."""
    start = _varint(handle)
    end = start + _varint(handle)
    if checksum(table[start : end + 1]) != table[end + 1 : end + 5]:
        raise ValueError("a checksum does not match")
    if table[end]:
        raise ValueError("it is compressed, which TensorFlow's Saver does not do")
    # A block ends with offsets for a binary search, and their count.
    size = end - start - 4 * (int.from_bytes(table[end - 4 : end], "little") + 1)
    entries, key = BytesIO(table[start : start + size]), b""
    while entries.tell() < size:
        shared, own, length = _varint(entries), _varint(entries), _varint(entries)
        key = key[:shared] + entries.read(own)
        yield key, entries.read(length)


def _entries(index: Path) -> dict[bytes, bytes]:
    table = index.read_bytes()
    try:
        if not table.endswith(_MAGIC):
            raise ValueError("it does not end as an index does")
        footer = BytesIO(table[-_FOOTER_SIZE:])
        _varint(footer), _varint(footer)  # the place of a block that bundles leave empty
        blocks = [_block(table, BytesIO(handle)) for _, handle in _block(table, footer)]
        if b"" not in (entries := dict(pair for block in blocks for pair in block)):
            raise ValueError("it has no header")
    except ValueError as error:
        raise DataLossError(f"{index} is damaged, or is no checkpoint: {error}") from None
    return entries


def _field(message: bytes, number: int) -> list[bytes]:
    """List the values of a protocol buffer's field. A message within it stays as its bytes."""
    parsed = from_extra("google.protobuf.empty_pb2").Empty.FromString(message)
    fields = from_extra("google.protobuf.unknown_fields").UnknownFieldSet(parsed)
    return [x.data for x in fields if x.field_number == number]


def _number(message: bytes, number: int) -> int:
    """Read an integer field, which a protocol buffer leaves out if it is zero."""
    return int(next(iter(_field(message, number)), 0))


def load_bundle(path: str, names: Iterable[str]) -> dict[str, torch.Tensor]:
    """Read those of the named tensors that a checkpoint has."""
    entries, tensors = _entries(index_of(path)), {}
    shards, is_big_endian = _number(entries[b""], 1), _number(entries[b""], 2)
    for name in (name for name in names if name.encode() in entries):
        entry = entries[name.encode()]
        dtype, shard, offset, size, crc = (_number(entry, n) for n in (1, 3, 4, 5, 6))
        if _field(entry, 7) or dtype not in _DTYPES or is_big_endian:
            how = "in partitions" if _field(entry, 7) else "in a dtype that the graph lacks"
            raise InvalidArgumentError(f"checkpoint {path} holds {name!r} {how}")
        if not (file := Path(f"{path}.data-{shard:05}-of-{shards:05}")).is_file():
            raise DataLossError(f"checkpoint {path} is damaged: {file} is missing")
        with file.open("rb") as stream:
            stream.seek(offset)
            data = stream.read(size)
        if checksum(data) != crc.to_bytes(4, "little"):
            raise DataLossError(f"{file} is damaged: the checksum of {name!r} does not match")
        sizes = [_number(axis, 1) for shape in _field(entry, 2) for axis in _field(shape, 2)]
        tensors[name] = torch.tensor(np.frombuffer(data, _DTYPES[dtype]).reshape(sizes))
    return tensors
