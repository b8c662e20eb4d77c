"""What the parts of this folder may ask of the recorder that they belong to.

A write or a rewritten call is recorded as further torch calls. So each part is given the recorder,
typed by this class, and never looks it up.
"""

from typing import Any, Protocol

from torch import Tensor

from treefold._eager.aliases import Aliases
from treefold._ir.rows import RowType
from treefold._ops.builtin import STACK, UNBIND
from treefold._pause.reading import Reader
from treefold._record.pending import Pending
from treefold._record.recorder import Recorder
from treefold._torch.calls import Args, Func, Kwargs


class TorchCallHandler(Protocol):
    """The three ways into `TorchCalls`. Each one leaves out the first step of the one above."""

    def call(self, func: Func, args: Args, kwargs: Kwargs) -> Any: ...

    def dispatch(self, func: Func, args: Args, kwargs: Kwargs) -> Any: ...

    def record(self, func: Func, args: Args, kwargs: Kwargs) -> Any: ...


class TorchRecorder(Recorder):
    """A recorder that also takes torch calls."""

    reader: Reader
    aliases: Aliases
    torch_calls: TorchCallHandler

    def emit(self, func: Func, *args: object, **kwargs: object) -> Pending:
        """Record a torch call, even from where the recorder's function mode is off."""
        return self.torch_calls.record(func, args, kwargs)  # type: ignore[no-any-return]

    def stack(self, type: RowType, values: list[int], axis: int) -> Pending:
        """Return one tensor that has these values as its rows along an axis."""
        whole = self.groups.stacked(STACK, type, values)
        return self.emit(Tensor.movedim, whole, 0, axis) if axis else whole

    def unbind(self, x: Pending, axis: int) -> Pending:
        """Return the group of a tensor's rows along an axis."""
        return self.groups.rows_of(UNBIND, self.emit(Tensor.movedim, x, axis, 0) if axis else x)
