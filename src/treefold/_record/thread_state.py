"""Torch's per-thread state, which examples must not see of one another, nor steps of examples."""

import gc
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal, NamedTuple, TypeVar

from torch.overrides import TorchFunctionMode

from treefold._ir.outcome import NeedsLoop
from treefold._ops.context import context, switched
from treefold._record.pool import forget_spare_values
from treefold._state.dry_run import plain_saving
from treefold._torch.internals import (
    dispatch_state,
    function_mode_at,
    function_mode_count,
    function_modes,
    inside_tensor_constructor,
    saved_tensor_hook,
    set_function_modes,
    thread_state,
)
from treefold._torch.mode import Mode, current_mode
from treefold._torch.settings import Settings, current_settings, set_settings, under_settings

Result = TypeVar("Result")


class TorchState(NamedTuple):
    mode: Mode
    function_modes: list[TorchFunctionMode]
    settings: Settings

    @classmethod
    def capture(cls) -> "TorchState":
        return cls(current_mode(), function_modes(), current_settings())

    def has_its_modes(self) -> bool:
        """Tell whether just its function modes are on. They are a stack, so the top one tells."""
        count = function_mode_count()
        if count != len(self.function_modes):
            return False
        return not count or function_mode_at(count - 1) is self.function_modes[-1]

    def is_current(self) -> bool:
        return (
            self.mode == current_mode()
            and self.has_its_modes()
            and self.settings == current_settings()
        )

    def restore(self) -> None:
        set_function_modes(self.function_modes)
        self.mode.restore()
        set_settings(self.settings)

    def entered(self) -> AbstractContextManager[None]:
        return nullcontext() if self.is_current() else self._switched()

    @contextmanager
    def _switched(self) -> Iterator[None]:
        before = function_modes()
        set_function_modes(self.function_modes)
        try:
            with self.mode.entered(), under_settings(self.settings):
                yield
        finally:
            set_function_modes(before)


class Outside:
    """The state in which a batch was called."""

    def __init__(self) -> None:
        self.mode, self.function_modes = current_mode(), function_modes()
        self._dispatch_state, self._hook = dispatch_state(), saved_tensor_hook()

    @contextmanager
    def entered(self, recorder: Literal[False] | None = None) -> Iterator[None]:
        """Leave the example's own code for a while: calls are then not recorded."""
        keys = self._dispatch_state() if inside_tensor_constructor() else nullcontext()
        state = TorchState(current_mode(), self.function_modes, current_settings())
        with switched(recorder=recorder), state.entered(), keys, plain_saving(unless=self._hook):
            yield


def restoring(function: Callable[[], Result], forget: Callable[[], None]) -> Result:
    """Call a function that runs a batch. If it raises, put this thread's state back.

    An interrupt may come between a change and the `try` that was to undo it. It may also leave
    what the model has learned half written, so that is dropped by a call of `forget`.
    A `NeedsLoop` that gets this far is raised as an error for the user.
    """
    fields, restore, settings = dict(vars(context)), thread_state(), current_settings()
    try:
        return function()
    except BaseException as error:
        if _is_interrupt(error):
            # Blocks that were never left would otherwise undo their changes at some later time.
            traceback.clear_frames(error.__traceback__)
            gc.collect(1)
            forget_spare_values()
            forget()
        vars(context).clear()
        vars(context).update(fields)
        restore()
        set_settings(settings)
        if isinstance(error, NeedsLoop):
            raise error.as_error() from None
        raise


def _is_interrupt(error: BaseException | None) -> bool:
    """Tell whether an error is an interrupt, or was raised while one was on its way out."""
    return error is not None and (
        not isinstance(error, Exception | NeedsLoop) or _is_interrupt(error.__context__)
    )
