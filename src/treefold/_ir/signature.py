"""The types of values, and of calls.

A `RowType` is one example's tensor without its numbers. A `Signature` says which calls may share a
step, and runs a `Batch` of them. Planning and execution know nothing else about a model.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treefold._device.transfers import numbers_of
from treefold._ir.rows import Slot
from treefold._ragged.arrays import bounds, ints, ranges
from treefold._ragged.forecast import Request
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import on_device
from treefold._torch.mode import Mode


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
    weights: Sequence[Tensor] | None = None
    """For a trace, its constants and shared arguments, with any repeats. None for opaque code."""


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
