"""Kinds of call, and signatures: all that planning and execution know about a model.

A `Kind` is a function, a mode, and arguments without their sizes. A `Signature` is a kind at some
sizes. Calls with one signature can share a step, whose arguments are a `Batch`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, Self

import torch
from torch import Tensor
from typing_extensions import TypeVar

from treefold._device.transfers import numbers_of
from treefold._ir.outcome import AT_ONCE, Outcome
from treefold._ir.pattern import Details, with_details
from treefold._ir.reason import Reason
from treefold._ir.rows import Slot
from treefold._ir.structure import NO_KEYWORDS, Container, Structure, slots
from treefold._ragged.arrays import Ints, bounds, ints, ranges
from treefold._ragged.forecast import Request
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import on_device
from treefold._torch.mode import Mode


class Batch(NamedTuple):
    """The arguments of several calls: a tensor per slot, and the offsets of each list."""

    rows: int
    tensors: Sequence[Any]
    """A slot whose sizes vary may have a `Jagged` in place of a tensor."""
    offsets: Sequence[Tensor] = ()
    sizes: Ints | None = None
    """If the calls have different signatures of one family, the `sizes` of each, as a matrix."""
    kernels: Callable[..., bool | None] | None = None
    """Runs a trace's nodes by compiled code, where there is some."""

    def take(self, slots: Sequence[Slot], rows: Sequence[int]) -> "Batch":
        """Return a copy of the batch that holds only these calls."""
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
            len(rows), tensors, offsets, None if self.sizes is None else self.sizes[chosen]
        )


class Reads(Protocol):
    """One state of all that some code reads. Another state is another object."""

    def tensors(self) -> Sequence[Tensor]: ...


class Traceable(NamedTuple):
    """A signature's computation without its checks, for a compiler."""

    key: Hashable
    """Identifies the computation, and is equal in every batch."""
    run: Callable[[Batch], Sequence[Tensor]]
    weights: Sequence[Tensor] | None = None
    """For a trace, its constants and shared arguments, with any repeats. None for opaque code."""
    reads: Reads | None = None
    """For opaque code, all that it reads, if a guard has shown that to be as a probe found it."""


class Kind(ABC):
    """A function, the mode that it is called in, and its arguments without their sizes."""

    mode: Mode
    pattern: Structure = Container(tuple, (NO_KEYWORDS,))
    """The structure of `(kwargs, *args)`. Sizes stay in it unless the function is traced."""
    is_torch_call = False
    is_for_batch = False
    """Whether it is the user's code, written for a batch."""
    weight_sizes: Sequence[int] = ()
    """How many elements each of its shared weights has, which a loop would read at every call."""
    is_weightless = False
    """Whether its results are known to need a gradient only if its arguments do."""
    has_widths = True
    """Whether its signatures may well come from layers of different widths."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The function's name in errors and reports."""

    @abstractmethod
    def run(self, signature: "Signature[Self]", batch: Batch) -> Sequence[Tensor | Jagged]:
        """Run a step, and return a column for each result slot. The batch must stay unchanged."""

    def requests(self, signature: "Signature[Self]", sizes: Ints) -> Iterable[Request]:
        """List the index tensors that a step with these sizes will probably want on a device."""
        return ()

    def carried(self, signature: "Signature[Self]") -> Sequence[int]:
        """List the slots, of the arguments and then the results, that are best left apart."""
        return ()

    def traceable(self, signature: "Signature[Self]") -> Traceable | None:
        """Return the computation for a compiler, or None if compiling it gains nothing."""
        return None

    def for_backward(self, signature: "Signature[Self]") -> "Signature[Kind]":
        """Return a signature that can run this one's steps again, and refers to little else.

        Python's collector cannot see through autograd's graph. If the graph led to the model, then
        a model that keeps a result would never be freed.
        """
        return signature


K = TypeVar("K", bound=Kind, covariant=True, default=Kind)


class Signature(Generic[K]):
    """A kind of call at some sizes, with the types of its arguments and results."""

    __slots__ = (
        *("arguments", "details", "family", "form", "is_across", "is_plain", "kind", "lists"),
        *("mode", "number", "obstacle", "outcome", "results", "singly", "size", "sizes", "trace"),
        *("states", "types"),
    )

    def __init__(
        self, kind: K, arguments: tuple[Slot, ...], outcome: Outcome, details: Details = ()
    ) -> None:
        self.kind, self.arguments, self.outcome, self.details = kind, arguments, outcome, details
        waits = outcome.method != AT_ONCE
        written = tuple([arguments[slot] for slot in outcome.overwrites if waits])
        self.results = slots(outcome.results) + written if waits else ()
        """What a call returns, and then the new values of the arguments that it writes to."""
        self.types = tuple([slot.type for slot in self.results])
        self.lists = max([slot.list_index for slot in arguments + self.results], default=-1) + 1
        # A tensor that is written to under no_grad keeps its gradient, so its copy must.
        self.mode = kind.mode._replace(grad=not kind.mode.inference) if written else kind.mode
        """The mode that its steps run in."""
        has_list = self.lists and any(slot.list_index >= 0 for slot in self.results)
        self.size = 0 if has_list else len(self.results)
        """How many values a call makes, or 0 if that depends on its lists."""
        self.is_plain = bool(self.size) and not (outcome.overwrites or outcome.same)
        """Whether a call does nothing but make a fixed number of new values."""
        self.family: Hashable = None
        """Signatures of one family differ only in `sizes`, and any one runs a step of all."""
        self.sizes: tuple[float, ...] = ()
        """The sizes of the arguments, any numbers among them, and the sizes of the results."""
        self.trace: Any = None
        """The `Trace` that holds for these sizes, if any. Only its kind looks into it."""
        self.form: object = None
        """The same object for signatures of one kind whose results differ only in sizes."""
        self.obstacle: Reason | None = None
        """Why its calls share no step with other sizes, or with `singly` none at all."""
        self.singly = self.is_across = False
        self.states: list[bool] = []
        """Which results are further `states`, once a step has shown that. Copies share it."""
        self.number = -1
        """Its place among the signatures of the tape that it is on."""

    def copy(self) -> Self:
        """Return a copy without a kind, which can be remembered and keeps no weight alive."""
        x = object.__new__(type(self))
        x.arguments, x.outcome, x.details = self.arguments, self.outcome, self.details
        x.results, x.types, x.lists = self.results, self.types, self.lists
        x.mode, x.size, x.is_plain = self.mode, self.size, self.is_plain
        x.sizes, x.trace, x.form = self.sizes, self.trace, self.form
        x.obstacle, x.singly, x.states = self.obstacle, self.singly, self.states
        x.family, x.is_across, x.number = None, False, -1
        return x

    def across(self, arguments: tuple[Slot, ...], results: tuple[Slot, ...]) -> Self:
        """Return the signature of a step that has calls from all over this one's family."""
        x = self.copy()
        x.kind, x.arguments, x.results = self.kind, arguments, results
        x.is_across, x.obstacle = True, None
        return x

    def of_kind(self, kind: Any) -> Self:
        """Return a copy whose steps another kind runs."""
        x = self.copy()
        x.kind, x.is_across = kind, self.is_across
        return x

    def for_backward(self) -> "Signature[Kind]":
        """Return what autograd's graph may hold in its place, as `Kind.for_backward` explains."""
        return self.kind.for_backward(self)

    @property
    def name(self) -> str:
        return self.kind.name

    @property
    def structure(self) -> Structure:
        """The structure of one call's `(kwargs, *args)`."""
        return with_details(self.kind.pattern, self.details) if self.details else self.kind.pattern

    def run(self, batch: Batch) -> Sequence[Any]:
        """Run a step. Each result is a tensor, or may be a `Jagged` if its type varies."""
        results = self.kind.run(self, batch)
        if self.trace is None and not self.is_across:
            return results
        pairs = zip(results, self.results, strict=True)
        return [
            x.rows.contiguous() if type(x) is Jagged and not t.varies else x for x, (t, _) in pairs
        ]

    def traceable(self) -> Traceable | None:
        return None if self.is_across else self.kind.traceable(self)
