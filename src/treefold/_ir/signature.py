"""The types of values, and of calls.

A `RowType` is one example's tensor without its numbers. A `Signature` says which calls may share a
step, and runs a `Batch` of them. Planning and execution know nothing else about a model.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from treefold._ir.arrays import bounds, ints, ranges
from treefold._torch.mode import Mode


class RowType:
    """The shape and dtype of one example's value, without the batch axis.

    Equal types are one object, because every recorded call hashes and compares several.

    >>> print(RowType((2, 3), torch.float32))
    float32[2, 3]
    """

    __slots__ = ("dtype", "numel", "shape")
    shape: torch.Size
    dtype: torch.dtype
    numel: int

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype) -> "RowType":
        if known := _row_types.get((shape, dtype)):
            return known
        new = super().__new__(cls)
        new.shape, new.dtype = torch.Size(shape), dtype
        new.numel = new.shape.numel()
        return _row_types.setdefault((shape, dtype), new)

    def __reduce__(self) -> tuple[object, ...]:
        return RowType, (tuple(self.shape), self.dtype)

    @staticmethod
    def of(tensor: Tensor) -> "RowType":
        return RowType(tensor.shape, tensor.dtype)

    @staticmethod
    def of_rows(tensor: Tensor) -> "RowType":
        return RowType(tensor.shape[1:], tensor.dtype)

    def empty(self, rows: int, device: torch.device) -> Tensor:
        return torch.empty(rows, *self.shape, dtype=self.dtype, device=device)

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


_row_types: dict[tuple[tuple[int, ...], torch.dtype], RowType] = {}


class Slot(NamedTuple):
    """One argument or result: a value per call, or one per member of one of the call's lists."""

    type: RowType
    list_index: int = -1

    def __str__(self) -> str:
        return str(self.type) if self.list_index < 0 else f"list of {self.type}"


def first_positions(slots: Sequence[Slot], lengths: Sequence[int]) -> list[int]:
    """Where each slot's values start among those of one call, and where the last stop."""
    sizes = (1 if slot.list_index < 0 else lengths[slot.list_index] for slot in slots)
    return list(accumulate(sizes, initial=0))


class Batch(NamedTuple):
    """The arguments of several calls: a tensor per slot, and the offsets of each list."""

    rows: int
    tensors: Sequence[Tensor]
    offsets: Sequence[Tensor] = ()

    def take(self, slots: Sequence[Slot], rows: Sequence[int]) -> "Batch":
        """A copy that holds only these calls."""
        chosen = ints(rows)
        members, offsets = [], []
        for tensor in self.offsets:
            edges = ints(tensor.tolist())
            sizes = edges[chosen + 1] - edges[chosen]
            members.append(ranges(edges[chosen], sizes))
            offsets.append(tensor.new_tensor(bounds(sizes)))
        members.append(chosen)  # where index -1 finds it
        tensors = [
            tensor[torch.from_numpy(members[slot.list_index])]
            for slot, tensor in zip(slots, self.tensors, strict=True)
        ]
        return Batch(len(chosen), tensors, offsets)


class Traceable(NamedTuple):
    """A signature's computation without its checks, for a compiler."""

    key: Hashable
    """The same in every batch."""
    run: Callable[[Batch], Sequence[Tensor]]


@dataclass(eq=False)
class Signature(ABC):
    """An operation with its types and mode. Calls with one signature can share a step."""

    arguments: tuple[Slot, ...]
    results: tuple[Slot, ...]
    lists: int
    mode: Mode
    singly: bool = False
    """Whether its calls run one at a time after all."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The operation's name in errors and reports."""

    def traceable(self) -> Traceable | None:
        """None if there is nothing to gain from compiling it."""
        return None

    @abstractmethod
    def run(self, batch: Batch) -> Sequence[Tensor]:
        """A tensor per result slot, of that slot's type. The batch must stay unchanged."""
