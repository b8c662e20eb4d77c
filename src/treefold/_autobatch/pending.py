"""The tensors that an example holds while its calls wait to be batched."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from treefold._autobatch.context import INSIDE_OPERATION, context
from treefold._autobatch.structure import map_leaves
from treefold._engine.signature import RowType

if TYPE_CHECKING:
    from treefold._autobatch.recorder import Recorder


class Example:
    __slots__ = ("calls", "index", "recorder")

    def __init__(self, recorder: "Recorder", index: int) -> None:
        self.recorder, self.index, self.calls = recorder, index, 0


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

    def __len__(self) -> int:
        if not self.row_type.shape:
            raise TypeError("len() of a 0-d tensor")
        return self.row_type.shape[0]

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        if self.example.recorder.finished:
            return repr(settle(self))
        return f"<pending {self.row_type}>"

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
            f"{func} was given a pending value by code that treefold cannot follow. "
            "Mark that code with td.batched."
        )


def settle(x: Any) -> Any:
    """The tensor of a pending value that is used outside its example. Anything else as it is."""
    if type(x) is not Pending:
        return x
    recorder = x.example.recorder
    if recorder.finished:
        if not hasattr(x, "settled"):
            x.settled = recorder.tensor(x)
        return x.settled
    if recorder.example is None:
        problem = "comes from a batch that failed, or from a weave, so it was never computed."
    elif context.recorder is INSIDE_OPERATION:
        problem = (
            "reached an operation through a closure, an attribute or a shared object. "
            "Pass it as an argument, alone or in a tuple, dataclass or dict."
        )
    elif x.example is not recorder.example or context.recorder is not recorder:
        problem = (
            f"belongs to example {x.example.index} and was used outside it. "
            "Examples share the model object, so keep their state in local variables."
        )
    else:
        problem = "can only be passed to operations marked with td.batched, or returned."
    raise RuntimeError(f"a pending {x.row_type} {problem}")
