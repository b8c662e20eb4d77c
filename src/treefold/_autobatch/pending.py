"""The tensors that an example holds while its calls wait to be batched."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from treefold._autobatch.context import INSIDE_OPERATION, context
from treefold._autobatch.structure import map_leaves
from treefold._engine.internals import without_function_modes
from treefold._engine.ragged import as_group, is_group
from treefold._engine.signature import RowType

if TYPE_CHECKING:
    from treefold._autobatch.recorder import Recorder


class Example:
    __slots__ = ("calls", "index", "recorder")

    def __init__(self, recorder: "Recorder", index: int) -> None:
        self.recorder, self.index, self.calls = recorder, index, 0


def _reading(read: Callable[..., Any], copy: bool = False) -> Any:
    """A method that needs the numbers. Examples pause only here, outside torch's own frames."""

    def method(x: "Pending", *args: Any, **kwargs: Any) -> Any:
        recorder = x.example.recorder
        tensor = settle(x) if recorder.finished else recorder.read(own(x))
        with without_function_modes():
            return read(
                tensor.clone() if copy and not recorder.finished else tensor, *args, **kwargs
            )

    return method


def _of_real_tensor(name: str) -> Any:
    return property(lambda x: getattr(settle(x), name))


class Pending(Tensor):
    """The result of a recorded call. One that is kept past its batch acts as its tensor."""

    # A real subclass, so that `isinstance(x, Tensor)` takes the same branch as in a loop.
    __slots__ = ("example", "row_type", "value")
    example: Example
    row_type: RowType
    value: int
    settled: Tensor

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.row_type.shape

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.row_type.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.example.recorder.setting.device

    def size(self, dim: int | None = None) -> Any:
        return self.row_type.shape if dim is None else self.row_type.shape[dim]

    def dim(self) -> int:
        return len(self.row_type.shape)

    def cpu(self, *args: Any, **kwargs: Any) -> Tensor:
        return self if self.is_cpu else settle(self).cpu(*args, **kwargs)

    def __len__(self) -> int:
        if not self.row_type.shape:
            raise TypeError("len() of a 0-d tensor")
        return self.row_type.shape[0]

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        if self.example.recorder.finished:
            return repr(settle(self))
        return f"<pending {self.row_type}>"

    def __array_wrap__(self, array: Any, *_: Any) -> Tensor:
        return torch.tensor(array)

    ndim: Any = property(dim)
    is_cpu: Any = property(lambda x: x.device.type == "cpu")
    is_cuda: Any = property(lambda x: x.device.type == "cuda")

    __bool__, __int__, __float__ = _reading(bool), _reading(int), _reading(float)
    __complex__, __format__ = _reading(complex), _reading(format)
    __index__, item, tolist = map(_reading, [Tensor.__index__, Tensor.item, Tensor.tolist])
    __array__, numpy = _reading(Tensor.__array__, copy=True), _reading(Tensor.numpy, copy=True)

    # These depend neither on the numbers alone nor on the type alone.
    requires_grad, grad_fn, is_leaf = map(_of_real_tensor, ["requires_grad", "grad_fn", "is_leaf"])
    data_ptr, untyped_storage = map(_of_real_tensor, ["data_ptr", "untyped_storage"])
    __deepcopy__, __reduce_ex__ = map(_of_real_tensor, ["__deepcopy__", "__reduce_ex__"])

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        args, kwargs = map_leaves(settle, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"{func} was given a pending value by code that treefold cannot follow, such as an "
            "autograd.Function or a torch.func transform. Mark that code with td.batched."
        )


class PendingGroup(Pending):
    """A list of values that the example sees as one tensor, and an operation as a `Ragged`.

    Its `value` is -1 until a torch call needs it in one piece.
    """

    members: Sequence[int]
    member_type: RowType
    is_cut_off = False
    """Whether that piece was made under `no_grad`, and so cannot serve a use with gradients."""


class Stored:
    """A value without a tensor to stand for it, such as one in a weave's result."""

    __slots__ = ("row_type", "value")

    def __init__(self, row_type: RowType, value: int) -> None:
        self.row_type, self.value = row_type, value


class StoredGroup:
    __slots__ = ("member_type", "members")

    def __init__(self, member_type: RowType, members: Sequence[int]) -> None:
        self.member_type, self.members = member_type, members


def is_list(x: Any) -> bool:
    """Whether this is a list, or a group that counts as one."""
    return isinstance(x, list | PendingGroup | StoredGroup) or (
        isinstance(x, Tensor) and is_group(x)
    )


def members_of(x: Any) -> Sequence[Any]:
    if isinstance(x, PendingGroup | StoredGroup):
        return [Stored(x.member_type, value) for value in x.members]
    with without_function_modes():
        return x if isinstance(x, list) else x.unbind()


def settle(x: Any) -> Any:
    """The real tensor of a pending value, computed now if need be. Anything else as it is."""
    if not isinstance(x, Pending):
        return x
    recorder = x.example.recorder
    if recorder.finished and hasattr(x, "settled"):
        return x.settled
    tensor = recorder.tensor(x if recorder.finished else own(x))
    if type(x) is PendingGroup:
        as_group(tensor)
    if recorder.finished:
        x.settled = tensor
    return tensor


def own(x: Pending) -> Pending:
    """The value, if the running example may use it."""
    recorder = x.example.recorder
    if recorder.closed:
        problem = "comes from a batch that failed, or from a weave, so it was never computed."
    elif context.recorder is INSIDE_OPERATION:
        problem = (
            "reached an operation through a closure, an attribute or a shared object. "
            "Pass it as an argument, alone or in a tuple, list, dataclass or dict."
        )
    elif x.example is not recorder.example:
        problem = (
            f"belongs to example {x.example.index} and was used outside it. "
            "Examples share the model object, so keep their state in local variables."
        )
    else:
        return x
    raise RuntimeError(f"a pending {x.row_type} {problem}")
