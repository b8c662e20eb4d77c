"""Files of tensors with a format version, which are never seen half written."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from treefold._files.atomic import write_atomically


def save_tensors(path: Path, tensors: Mapping[str, Tensor], format: str, version: int) -> None:
    copies = {name: x.detach().cpu().contiguous().clone() for name, x in tensors.items()}
    metadata = {"format": format, "version": str(version), "crc32": _checksum(copies)}
    write_atomically(path, safetensors.torch.save(copies, metadata))


def load_tensors(path: Path, format: str, version: int) -> dict[str, Tensor]:
    """Read a file. Raise a `ValueError` if it is damaged, of another format or too new."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != format:
                raise ValueError(f"{path} is not a {format}")
            if metadata.get("version") not in [str(n + 1) for n in range(version)]:
                raise ValueError(
                    f"{path} has format version {metadata.get('version')}, and this treefold "
                    f"reads up to {version}. Upgrade treefold."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or not a {format}: {error}") from None
    if metadata.get("crc32") != _checksum(tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    return tensors


def format_of(path: Path) -> str | None:
    """Return the format that a file says it has, or None if it cannot be read."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("format")
    except (OSError, safetensors.SafetensorError):
        return None


def version_of(path: Path) -> int:
    """Return the format version of a file that `load_tensors` has accepted."""
    with safetensors.safe_open(path, "pt") as file:
        return int(file.metadata()["version"])


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, total)
    return str(total)
