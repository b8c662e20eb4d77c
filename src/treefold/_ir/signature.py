"""The types of values, and of calls.

A `RowType` is one example's tensor without its numbers. A `Signature` says which calls may share a
step, and runs a `Batch` of them. Planning and execution know nothing else about a model.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treefold._ir.arrays import bounds, ints, ranges
from treefold._ir.forecast import Request
from treefold._ir.jagged import Jagged
from treefold._ir.sizes import on_device
from treefold._torch.devices import numbers_of
from treefold._torch.mode import Mode

VARIES = -1
"""In the type of a step's argument or result: a size that differs from call to call."""


class RowType:
    """The shape, dtype and device of one example's value, without the batch axis.

    Equal types are one object, because every recorded call hashes and compares several.

    >>> print(RowType((2, 3), torch.float32))
    float32[2, 3]
    """

    __slots__ = (
        "__weakref__",
        "device",
        "dtype",
        "numel",
        "pattern",
        "shape",
        "stand_in",
        "varies",
    )
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device | None
    """None for the model's own, its home, so that weaves and plans can follow the model."""
    varies: bool
    numel: int
    """0 if it varies."""
    pattern: "RowType"
    """The same with every size varying."""
    stand_in: "RowType"
    """One of few types, which torch's argument parser treats as it does this one."""

    def __new__(
        cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | None = None
    ) -> "RowType":
        if (ref := _row_types.get((shape, dtype, device))) and (known := ref()):
            return known
        new, shape, rank = super().__new__(cls), tuple(shape), len(shape)
        new.shape, new.dtype, new.varies = torch.Size(shape), dtype, VARIES in shape
        new.device, new.numel = device, 0 if new.varies else new.shape.numel()
        pattern, stand_in = (VARIES,) * rank, (1 if new.numel == 1 else 2,) * rank
        new.pattern = new if shape == pattern else new.sized(pattern)
        is_own = new.varies or (shape == stand_in and device is None)
        new.stand_in = new if is_own else RowType(stand_in, dtype)
        # Sizes may be ever new, so the table must not keep a type alive.
        ref = weakref.ref(new, partial(_row_types.pop, key := (shape, dtype, device)))
        return _row_types.setdefault(key, ref)() or new

    def __reduce__(self) -> tuple[object, ...]:
        return RowType, (tuple(self.shape), self.dtype, *filter(None, [self.device]))

    @staticmethod
    def of(tensor: Tensor) -> "RowType":
        """As if it were at home."""
        return RowType(tensor.shape, tensor.dtype)

    @staticmethod
    def of_rows(tensor: Tensor) -> "RowType":
        return RowType(tensor.shape[1:], tensor.dtype)

    def sized(self, shape: Sequence[int]) -> "RowType":
        return RowType(tuple(shape), self.dtype, self.device)

    def on(self, device: torch.device | None) -> "RowType":
        return self if device == self.device else RowType(self.shape, self.dtype, device)

    def empty(self, rows: int, home: torch.device) -> Tensor:
        shape = [max(size, 0) for size in self.shape] if self.varies else self.shape
        return torch.empty(rows, *shape, dtype=self.dtype, device=self.device or home)

    def __repr__(self) -> str:
        text = f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}".replace("-1", "*")
        return f"{text} on {self.device}" if self.device else text


_row_types: dict[Hashable, weakref.ref[RowType]] = {}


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
    tensors: Sequence[Any]
    """One whose type varies may be a `Jagged`."""
    offsets: Sequence[Tensor] = ()
    sizes: Any = None
    """If the calls have different signatures of one family, the `sizes` of each, as a matrix."""
    fuser: Any = None
    """The model's, if such calls are to be fused."""

    def take(self, slots: Sequence[Slot], rows: Sequence[int]) -> "Batch":
        """A copy that holds only these calls."""
        chosen = ints(rows)
        members, offsets = [], []
        for tensor in self.offsets:
            edges = numbers_of(tensor)
            sizes = edges[chosen + 1] - edges[chosen]
            members.append(ranges(edges[chosen], sizes))
            offsets.append(on_device(bounds(sizes), tensor.device))
        members.append(chosen)  # where index -1 finds it
        tensors = [
            x.take(members[n]) if type(x) is Jagged else x[torch.from_numpy(members[n])]
            for (_, n), x in zip(slots, self.tensors, strict=True)
        ]
        return Batch(
            len(chosen), tensors, offsets, self.sizes if self.sizes is None else self.sizes[chosen]
        )


class Traceable(NamedTuple):
    """A signature's computation without its checks, for a compiler."""

    key: Hashable
    """The same in every batch."""
    run: Callable[[Batch], Sequence[Tensor]]
    is_for_one: bool = False
    """Whether its code was written for one example."""


@dataclass(eq=False)
class Signature(ABC):
    """An operation with its types and mode. Calls with one signature can share a step."""

    arguments: tuple[Slot, ...]
    results: tuple[Slot, ...]
    lists: int
    mode: Mode
    singly: bool = False
    """Whether its calls run one at a time after all."""
    obstacle: str = ""
    """Why they do, or why they share no step with other sizes."""
    family: Hashable = None
    """Signatures with the same one differ only in `sizes`, and any of them runs a batch of all."""
    sizes: tuple[Any, ...] = ()
    """Those of the arguments, any numbers among the arguments, and those of the results."""
    is_torch_call: bool = False
    weight_size: int = 0
    """The numbers in a torch call's weights, which a loop would go through at every call."""
    is_weightless: bool = False
    """Whether it is an operation whose results need a gradient only if its arguments do."""
    has_widths: bool = True
    """Whether a family may well hold calls from layers of different widths."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The operation's name in errors and reports."""

    def covers(self, sizes: Any) -> bool:
        """Whether it can run calls with this matrix of sizes, which another process has planned."""
        return True

    def requests(self, sizes: Any) -> Iterable[Request]:
        """The index tensors that a step with these sizes will probably want on a device."""
        return ()

    def traceable(self) -> Traceable | None:
        """None if there is nothing to gain from compiling it."""
        return None

    @abstractmethod
    def run(self, batch: Batch) -> Sequence[Any]:
        """A tensor per result slot, of that slot's type. The batch must stay unchanged."""


class AcrossSizes(Signature):
    """That of steps whose calls are of one family. `member` is any of its signatures."""

    def __init__(
        self, member: Signature, arguments: tuple[Slot, ...], results: tuple[Slot, ...]
    ) -> None:
        super().__init__(arguments, results, member.lists, member.mode)
        self._member, self.weight_size = member, member.weight_size

    @property
    def name(self) -> str:
        return self._member.name

    def run(self, batch: Batch) -> Sequence[Any]:
        return as_columns(self._member.run(batch), self.results)


def as_columns(results: Sequence[Any], slots: Sequence[Slot]) -> list[Any]:
    """A plain tensor for each result whose type does not vary."""
    pairs = zip(results, slots, strict=True)
    return [x.rows.contiguous() if type(x) is Jagged and not t.varies else x for x, (t, _) in pairs]
