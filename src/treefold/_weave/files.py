"""Save weaves to a safetensors file, and load them without importing or running any code.

The file has one array for each dtype, and JSON in two more. In `index`, "weaves" has an item of
`format` for each weave, and "shared" the items that many have in common. In `reads`, which is new
in version 3, "states" are lists of checksums, and "weaves" has the place there of each weave's own.
"""

import dataclasses
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum
from functools import partial, reduce
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from treefold._files import load_tensors, save_tensors
from treefold._ir.values import with_packed_lists
from treefold._weave.format import TAGS, VERSION, Common, Tags, Writer, as_json, decode
from treefold._weave.reads import Checksum, Checksums
from treefold._weave.weave import WEAVE_TAGS, Weave

_FORMAT = "treefold weave file"


def save_weaves(weaves: Iterable[Weave], path: str | os.PathLike[str]) -> None:
    """Write weaves to a safetensors file. If that fails, an earlier file stays as it was.

    Args:
        weaves: What `model.weave` gave.
        path: The file, whose folder must exist.

    Raises:
        TypeError: If an item is no weave, or its result holds an object that cannot be stored.

    Examples:
        >>> model = td.autobatch(td.batched(lambda x: 2 * x, name="double"))
        >>> td.save_weaves([model.weave(3)], "train.safetensors")
        >>> model(td.load_weaves("train.safetensors"))
        tensor([6])
    """
    writer, roots, places = _FileWriter(), [], []
    states: dict[int, tuple[int, Checksums]] = {}
    for index, weave in enumerate(weaves):
        try:
            if not isinstance(weave, Weave):
                raise TypeError(f"expected a weave from model.weave, not {weave!r:.60}")
            if weave._obstacle:
                raise TypeError(
                    f"this weave only holds its example, so it cannot be saved: {weave._obstacle}"
                )
            roots.append(weave._encode(writer))
            places.append(states.setdefault(id(weave._reads), (len(states), weave._reads))[0])
        except Exception as error:
            error.add_note(f"  weave:     {index} (counting from 0)")
            raise
    tensors = {name: torch.cat(parts) for name, parts in writer.arrays.items()}
    if "complex128" in tensors:  # which safetensors has no name for
        tensors["complex128"] = tensors["complex128"].view(torch.float64)
    tensors["index"] = _as_array({"shared": writer.shared, "weaves": roots})
    tensors["reads"] = _as_array({"states": [x for _, x in states.values()], "weaves": places})
    save_tensors(Path(path), tensors, _FORMAT, VERSION)


def load_weaves(path: str | os.PathLike[str]) -> list[Weave]:
    """Read what `save_weaves` wrote. Classes in the weaves' results must be imported already.

    Args:
        path: The file.

    Returns:
        The weaves, in their order.

    Raises:
        ValueError: If the file is damaged, of another kind, or from a later release.

    Examples:
        >>> model = td.autobatch(td.batched(lambda x: 2 * x, name="double"))
        >>> td.save_weaves([model.weave(3)], "train.safetensors")
        >>> model(td.load_weaves("train.safetensors"))
        tensor([6])
    """
    arrays = load_tensors(Path(path), _FORMAT, VERSION)
    try:
        weaves = _read(arrays)
    except TypeError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    except LookupError as error:
        raise ValueError(
            f"{path} needs {error.args[0]}, which this program does not have"
        ) from None
    for weave in weaves:
        weave._file, weave._result = os.fspath(path), with_packed_lists(weave._result)
    return weaves


def _read(arrays: dict[str, Tensor]) -> list[Weave]:
    """Raise a `TypeError` for damage, and a `LookupError` for what this program does not have."""

    def part(dtype: str, start: int, *shape: int) -> Tensor:
        whole = named(dtype).view(torch.complex128) if dtype == "complex128" else named(dtype)
        return whole[start : start + torch.Size(shape).numel()].view(shape)

    def named(name: str) -> Tensor:
        if name not in arrays:
            raise TypeError(f"it has no array {name!r}")
        return arrays[name]

    index, shared = json.loads(named("index").numpy().tobytes()), list[Common]()
    tags: Tags = {
        **TAGS,
        **WEAVE_TAGS,
        "shared": shared.__getitem__,
        "tensor": lambda *place: part(*place).clone(),
        "array": lambda *place: part(*place).numpy(),
        "scalar": lambda *place: part(*place).numpy()[()],
        "class": partial(_imported, is_enum=False),
        "enum": lambda module, name, member: _imported(module, name, is_enum=True)[member],  # type: ignore[index]
    }
    for item in index["shared"]:
        shared.append(decode(item, tags, {}))
    weaves = [decode(item, tags, {}) for item in index["weaves"]]
    if "reads" in arrays:
        found = json.loads(arrays["reads"].numpy().tobytes())
        states = [Checksums(map(Checksum._make, state)) for state in found["states"]]
        for weave, place in zip(weaves, found["weaves"], strict=True):
            weave._reads = states[place]
    return weaves


def _is_container(cls: type) -> bool:
    return issubclass(cls, tuple | dict) or dataclasses.is_dataclass(cls)


def _imported(module: str, name: str, is_enum: bool) -> type:
    """Return an enum or a container class from a module that is imported already."""
    cls = reduce(lambda x, part: getattr(x, part, None), name.split("."), sys.modules.get(module))
    if isinstance(cls, type) and (issubclass(cls, Enum) if is_enum else _is_container(cls)):
        return cls
    raise LookupError(f"the class {module}.{name}")


def _as_array(x: object) -> Tensor:
    return torch.frombuffer(bytearray(as_json(x).encode()), dtype=torch.uint8)


class _FileWriter(Writer):
    def __init__(self) -> None:
        super().__init__()
        self.arrays: dict[str, list[Tensor]] = defaultdict(list)
        self.shared: list[object] = []
        self._places: dict[Common, int] = {}
        self._filled: dict[str, int] = defaultdict(int)

    def _shared(self, x: Common) -> object:
        if x not in self._places:
            self.shared.append(self._record(x))
            self._places[x] = len(self.shared) - 1
        return ["shared", self._places[x]]

    def _other(self, x: object) -> object:
        match x:
            case Tensor():
                return self._appended("tensor", x)
            case np.ndarray() | np.generic() if x.dtype.kind in "biufc":
                tag = "array" if isinstance(x, np.ndarray) else "scalar"
                return self._appended(tag, torch.from_numpy(np.array(x)))
            case type() if _is_container(x):
                return ["class", x.__module__, x.__qualname__]
            case Enum():
                return ["enum", type(x).__module__, type(x).__qualname__, x.name]
        raise TypeError(
            f"a {type(x).__name__} in a weave cannot be saved. "
            "Use numbers, strings, arrays, tuples, lists, dicts and dataclasses."
        )

    def _appended(self, tag: str, x: Tensor) -> object:
        dtype = str(x.dtype).removeprefix("torch.")
        self.arrays[dtype].append(x.detach().cpu().flatten())
        self._filled[dtype] += x.numel()
        return [tag, dtype, self._filled[dtype] - x.numel(), *x.shape]
