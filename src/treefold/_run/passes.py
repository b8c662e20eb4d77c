"""Keep state for the length of one backward pass, such as gradient buffers."""

from collections.abc import Callable
from typing import Generic, TypeVar

from treefold._torch.internals import after_backward_pass, backward_pass_id

State = TypeVar("State")


class PerPass(Generic[State]):
    """A fresh state for each backward pass, dropped when the pass ends.

    Clearing one state after use would not do: `autograd.grad` may stop short of the node that
    clears it, and a retained graph would start its next pass with the leftovers.
    """

    def __init__(self, create: Callable[[], State]) -> None:
        self.create = create
        self._states: dict[int, State] = {}

    def get(self) -> State:
        key, states = backward_pass_id(), self._states
        # Each device has its own thread in backward.
        if key not in states and states.setdefault(key, new := self.create()) is new:
            after_backward_pass(lambda: states.pop(key))
        return states[key]

    def take(self) -> State:
        """Return this pass's state, and leave a fresh one in its place."""
        state = self.get()
        self._states[backward_pass_id()] = self.create()
        return state
