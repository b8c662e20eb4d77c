"""What the parts of this folder may ask of the recorder that they belong to.

A write or a rewritten call is recorded as further torch calls. So each part is given the recorder,
typed by this class, and never looks it up.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from treefold._eager.aliases import Aliases
from treefold._ops.target import Args, Kwargs
from treefold._pause.recorder import PausingRecorder

TorchFunction = Callable[..., Any]


class TorchCallHandler(Protocol):
    """The three ways into `TorchCalls`, from the outermost."""

    def call(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any: ...

    def dispatch(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any: ...

    def record(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any: ...


class TorchRecorder(PausingRecorder):
    """A recorder that also takes torch calls."""

    aliases: Aliases
    torch_calls: TorchCallHandler

    def emit(self, func: TorchFunction, *args: object, **kwargs: object) -> Any:
        """Record a torch call, even from where the recorder's function mode is off."""
        return self.torch_calls.record(func, args, kwargs)

    @abstractmethod
    def anchor(self, x: Tensor) -> None:
        """Give a pending value a real tensor, through which all its uses send their gradients."""
