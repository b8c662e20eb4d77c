"""Torch's per-thread state, which examples must not see of one another, nor steps of examples."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, NamedTuple

from treefold._ops.context import switched
from treefold._torch.dry_run import plain_saving
from treefold._torch.internals import (
    dispatch_state,
    function_mode_at,
    function_mode_count,
    function_modes,
    inside_tensor_constructor,
    saved_tensor_hook,
    set_function_modes,
)
from treefold._torch.mode import Mode, current_mode


class TorchState(NamedTuple):
    mode: Mode
    function_modes: list[Any]

    @classmethod
    def capture(cls) -> "TorchState":
        return cls(current_mode(), function_modes())

    def has_its_modes(self) -> bool:
        """Whether just its function modes are on. They are a stack, so the top one tells."""
        count = function_mode_count()
        if count != len(self.function_modes):
            return False
        return not count or function_mode_at(count - 1) is self.function_modes[-1]

    def is_current(self) -> bool:
        return self.mode == current_mode() and self.has_its_modes()

    def entered(self) -> AbstractContextManager[None]:
        return nullcontext() if self.is_current() else self._switched()

    @contextmanager
    def _switched(self) -> Iterator[None]:
        before = function_modes()
        set_function_modes(self.function_modes)
        try:
            with self.mode.entered():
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
        state = TorchState(current_mode(), self.function_modes)
        with switched(recorder=recorder), state.entered(), keys, plain_saving(unless=self._hook):
            yield
