"""The types of one example's values, and of the arguments and results that hold them."""

import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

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
        "erased",
        "numel",
        "pattern",
        "proxy",
        "shape",
        "varies",
    )
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device | None
    """None means the model's own device, so that weaves and plans can follow the model."""
    varies: bool
    numel: int
    """The number of elements, or 0 if a size varies."""
    pattern: "RowType"
    """This type with every size varying."""
    erased: "Slot"
    """The slot of that pattern, which stands for the value in a kind of call."""
    proxy: "RowType"
    """One of few types, which torch's argument parser treats as it does this one."""

    def __new__(
        cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | None = None
    ) -> "RowType":
        if (ref := _row_types.get((shape, dtype, device))) and (known := ref()):
            return known
        new, shape, rank = super().__new__(cls), tuple(shape), len(shape)
        new.shape, new.dtype, new.varies = torch.Size(shape), dtype, VARIES in shape
        new.device, new.numel = device, 0 if new.varies else new.shape.numel()
        pattern, proxy = (VARIES,) * rank, (1 if new.numel == 1 else 2,) * rank
        new.pattern = new if shape == pattern else new.sized(pattern)
        new.erased = Slot(new) if new.pattern is new else new.pattern.erased
        is_own = new.varies or (shape == proxy and device is None)
        new.proxy = new if is_own else RowType(proxy, dtype)
        # Sizes may be ever new, so the table must not keep a type alive.
        ref = weakref.ref(new, partial(_row_types.pop, key := (shape, dtype, device)))
        return _row_types.setdefault(key, ref)() or new

    def __reduce__(self) -> tuple[object, ...]:
        return RowType, (tuple(self.shape), self.dtype, *filter(None, [self.device]))

    @staticmethod
    def of(tensor: Tensor) -> "RowType":
        """Return a tensor's type, as if the tensor were on the model's own device."""
        return RowType(tensor.shape, tensor.dtype)

    @staticmethod
    def of_rows(tensor: Tensor) -> "RowType":
        """Return the type of each of a tensor's rows, likewise without a device."""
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
    """Return where each slot's values start among a call's, and where the last ones stop."""
    sizes = (1 if slot.list_index < 0 else lengths[slot.list_index] for slot in slots)
    return list(accumulate(sizes, initial=0))
