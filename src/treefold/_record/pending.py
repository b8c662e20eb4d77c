"""Pending values: the tensors that an example holds while its calls wait to be batched.

One knows its shape, dtype and device, and its number on the tape. Asking for its numbers, as
`.item()` does, pauses the example until they are computed.
"""

import copy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from treefold._ir.containers import map_leaves
from treefold._ir.outcome import NeedsLoop
from treefold._ir.rows import RowType
from treefold._ir.values import Placeholder, materialise
from treefold._ragged.arrays import Array
from treefold._torch.calls import Args, Func, Kwargs
from treefold._torch.frames import frame_outside, is_library, is_users_own, only_tests
from treefold._torch.internals import without_function_modes


class ValueSource(Protocol):
    """Where an example's values come from: its batch, while that runs or after it has ended."""

    device: torch.device
    finished: bool

    def is_running(self, example: "Example") -> bool:
        """Tell whether the caller is this example's own code, and may read values."""

    def read(self, x: "Pending") -> Tensor:
        """Return a value's numbers on the host. The caller must not change them."""

    def materialise(self, x: "Pending") -> Tensor:
        """Return a real tensor for a value, which is part of autograd's graph."""

    def lend(self, x: "Pending", array: Array) -> None:
        """Note that the example has been given a value's numbers as a NumPy array."""


class Example:
    """One example of a batch, with the number of calls that it has made."""

    __slots__ = ("calls", "errors", "index", "source")

    def __init__(self, source: ValueSource, index: int) -> None:
        self.source, self.index, self.calls = source, index, 0
        self.errors: tuple[Exception, ...] = ()
        """In a stream, why it is to end at its next read."""


def _reading(read: Func, lends: bool = False) -> Any:
    """Make a method that needs the numbers. Examples pause only here, outside torch's frames."""

    def method(x: "Pending", *args: object, **kwargs: object) -> object:
        source = x.example.source
        tensor = source.read(x)
        with without_function_modes():
            tensor = tensor.clone() if lends and not source.finished else tensor
            result = read(tensor, *args, **kwargs)
        if lends and x.is_cpu:
            source.lend(x, result)
        return result

    return method


def _of_real_tensor(name: str) -> Any:
    """Make a property that computes the value and gives its real tensor's attribute."""

    def get(x: "Pending") -> object:
        tensor = materialise(x)
        with without_function_modes():
            return getattr(tensor, name)

    return property(get)


class Anchor(NamedTuple):
    """The real tensor that a pending value stands for, and its version when it was last copied."""

    tensor: Tensor
    version: int = -1


class Builder(Protocol):
    """What a deferred result needs of the tape's builder."""

    example: Example

    def become(self, x: "Pending", other: Tensor) -> None: ...


@dataclass(slots=True)
class Deferral:
    """A call that was put off, since its example could not pause where it was made."""

    make: Callable[[], Tensor]
    builder: Builder
    copy_of: "Pending | None" = None
    """For a copy to the host, its source, which can be read without making the copy."""
    rows: object = None
    """For a tensor whose rows are being written, those rows, which can be indexed as they are."""


class Pending(Placeholder):
    """The result of a recorded call. One that is kept past its batch acts as its tensor."""

    # A real subclass, so that `isinstance(x, Tensor)` takes the same branch as in a loop.
    __slots__ = ()
    example: Example

    # Few values have any of these, or attributes of a user's. The pool never reuses one that does.
    _anchor: Anchor | None = None
    _deferral: Deferral | None = None
    _real_view: Tensor | None = None
    """For a deferred result that turned out to be a view of a real tensor, that view."""
    _unbound: object = None
    """Its rows, once it is indexed row by row."""
    _member: "Pending | None" = None
    """For a group, one member, which is kept alive so that a write to its tensor is refused."""
    _is_retired = False
    """Whether torch has seen it with another shape or a node, which rules out its reuse."""

    def _materialise(self) -> Tensor:
        return self.example.source.materialise(self)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.row_type.shape

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.row_type.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.row_type.device or self.example.source.device

    def size(self, dim: int | None = None) -> Any:
        return self.row_type.shape if dim is None else self.row_type.shape[dim]

    def dim(self) -> int:
        return len(self.row_type.shape)

    def numel(self) -> int:
        return self.row_type.numel

    def __contains__(self, x: object) -> bool:
        return bool((self == x).any())  # type: ignore[attr-defined]

    def __len__(self) -> int:
        if not self.row_type.shape:
            raise TypeError("len() of a 0-d tensor")
        return self.row_type.shape[0]

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        """Show the numbers, except to torch or a debugger, which must not make it wait."""
        frame = frame_outside()
        return self._text(is_users_own(frame) or not (is_library(frame) or sys.gettrace()))

    def __str__(self) -> str:
        return self._text(may_wait=True)

    def _text(self, may_wait: bool) -> str:
        if (source := self.example.source).finished:
            return repr(materialise(self))
        if not (may_wait and source.is_running(self.example)):
            return f"<pending {self.row_type}>"
        numbers = source.read(self)
        with without_function_modes():
            return repr(numbers)

    def __copy__(self) -> object:
        if not self.example.source.finished:
            raise NeedsLoop("they make a shallow copy of a computed value, which shares its memory")
        return copy.copy(materialise(self))

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        frame = frame_outside()
        if not (self.example.source.finished or is_library(frame) or only_tests(frame)):
            raise NeedsLoop("they use a node of autograd's graph, which batched calls share")
        tensor = materialise(self)
        with without_function_modes():
            return tensor.grad_fn

    def __array_wrap__(self, array: Array, *_: object) -> Tensor:
        return torch.tensor(array)

    ndim = property(dim)
    is_nested = False
    is_cpu = property(lambda x: x.device.type == "cpu")
    is_cuda = property(lambda x: x.device.type == "cuda")

    __bool__, __int__, __float__ = _reading(bool), _reading(int), _reading(float)
    __complex__, __format__ = _reading(complex), _reading(format)
    __index__, item, tolist = map(_reading, [Tensor.__index__, Tensor.item, Tensor.tolist])
    __array__, numpy = _reading(Tensor.__array__, lends=True), _reading(Tensor.numpy, lends=True)

    # These depend neither on the numbers alone nor on the type alone.
    requires_grad = _of_real_tensor("requires_grad").setter(lambda x, on: x.requires_grad_(on))
    grad = _of_real_tensor("grad").setter(
        lambda x, y: setattr(materialise(x), "grad", materialise(y))
    )
    is_leaf = _of_real_tensor("is_leaf")
    __reduce_ex__ = _of_real_tensor("__reduce_ex__")

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        tensor = materialise(self)  # which `deepcopy` keeps alive, as the memo knows it by its id
        with without_function_modes():
            return copy.deepcopy(tensor, memo)

    @classmethod
    def __torch_function__(
        cls, func: Func, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        args, kwargs = map_leaves(materialise, (args, kwargs or {}))
        return func(*args, **kwargs)


class PendingGroup(Pending):
    """A list of values that the example sees as one tensor, and an operation as a `Ragged`.

    Its `value` is -1 until a torch call needs it in one piece.
    """

    is_cut_off = False
    """Whether that piece was made under `no_grad`, and so cannot serve a use with gradients."""


def tracked_anchor(x: object) -> Tensor | None:
    """Return the real tensor that a value stands for, if that needs a gradient."""
    anchor = x._anchor if type(x) is Pending else None
    with without_function_modes():
        return anchor.tensor if anchor and anchor.tensor.requires_grad else None


def drop_anchor(x: Pending) -> None:
    if x._anchor:
        del x._anchor


def values_of(x: Pending) -> Sequence[int]:
    return x.members if type(x) is PendingGroup else (x._value,)


def member_type_of(x: Pending) -> RowType:
    return x.member_type if type(x) is PendingGroup else x.row_type
