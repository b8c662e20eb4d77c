"""What a model has learned about the state that its examples share, and how to run them for it.

Examples that change such state cannot overlap, so they run in a plain loop. It may have been only a
cache that was filled, so batching is tried again, each time after twice as many examples.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import nn

from treefold._state.places import Gauge, ModuleSetting
from treefold._state.reach import Wraps
from treefold._state.snapshot import Snapshot
from treefold._state.usage import Purpose
from treefold._torch.frames import warn

Result = TypeVar("Result")

_MAX_PATIENCE = 256  # examples
_SWAPPED_BY_BLOCKS = [  # such as `redirect_stdout` and `catch_warnings`
    (sys, "stdout"),
    (sys, "stderr"),
    (warnings, "filters"),
    (warnings, "showwarning"),
    (warnings, "_showwarnmsg_impl"),
]


class Sharing:
    def __init__(self, function: object) -> None:
        self._function, owner = function, getattr(function, "__self__", function)
        self.has_loop = not (isinstance(owner, Wraps) and owner._needs_recorder)
        """Whether its function can run as plain Python. A block cannot, and is recorded alone."""
        self._snapshot: Snapshot | None = None
        self._patience, self._has_warned = 0, False
        self.to_loop = 0
        """How many examples are to run in a loop before batching is tried again."""
        self.cause = ""
        """Why they last had to."""
        self.is_wary = False
        """Whether examples may well have to be put back: some have paused, run again or changed
        large arguments in a stream, or the code catches errors or seeds a generator."""
        self.model_size = self.example_size = 0
        """How many objects the last snapshots took in: of the model, and of each example."""
        self.restores = False
        """Whether an example was seen to change shared state, and to put it back before its end."""
        self.is_proven = False
        """Whether an example was seen to pause, and to end without having changed any."""
        self.has_been_too_late = False
        """Whether an example had to run again and could not, for what was among its arguments."""
        self.pauses = 0
        """How often its examples have paused."""
        self.class_testers: list[dict[str, object]] = []
        """The globals of its code that may compare `type(x)` with `Tensor`."""
        self.passes_tensors_to_cpp = False
        """Whether its code may hand tensors to a C++ extension."""
        self.seeds = False
        """Whether its examples may seed a global random generator, or restore its state."""

    def take(self, more: Sequence[object] = ()) -> Snapshot:
        """Return a snapshot of all that the model reaches. No other thread gets it until `keep`."""
        last, self._snapshot = self._snapshot, None
        snapshot = None if last is None or more else last.renewed()
        if snapshot is None:
            hooks = vars(nn.modules.module)["_global_forward_hooks"]
            snapshot = Snapshot.of(Purpose.EXAMPLES, [self._function, hooks, *more])
            read, write = torch.get_default_dtype, torch.set_default_dtype
            snapshot.add_places([Gauge(None, read, write, "torch's default dtype")])
            snapshot.add_places([ModuleSetting(x, vars(x), name) for x, name in _SWAPPED_BY_BLOCKS])
        if self.seeds and not snapshot.reach.usage.seeds:
            snapshot.add([torch.manual_seed])
        self.class_testers = [*snapshot.reach.usage.class_testers.values()]
        self.passes_tensors_to_cpp |= snapshot.reach.passes_tensors_to_cpp
        return snapshot

    def keep(self, snapshot: Snapshot) -> None:
        """Take back a snapshot for the next batch, and learn from what it found."""
        snapshot.drop_gradients()
        usage, self._snapshot = snapshot.reach.usage, snapshot
        self.model_size = snapshot.reach.size
        self.seeds |= usage.seeds
        self.is_wary |= usage.catches or usage.seeds

    def note_conflict(self, cause: str) -> None:
        """Note that examples could not overlap, for a cause such as "they change 'log'"."""
        if self._patience and not self._has_warned:
            self._has_warned = True
            warn(f"the examples run one after another, since {cause}")
        self._patience = min(2 * self._patience or 1, _MAX_PATIENCE)
        self.to_loop, self.cause, self.is_wary = self._patience, cause, True

    def note_success(self) -> None:
        self._patience //= 2

    def run_in_loop(self, example: Callable[[], Result]) -> Result:
        """Run one example as plain Python. If the last one changes anything, the loop goes on."""
        self.to_loop = max(self.to_loop - 1, 0)
        if self.to_loop:
            return example()
        snapshot = self.take()
        result = example()
        if changes := snapshot.changes(bulk=False):
            self.note_conflict(about_changing(snapshot.name(changes[0])))
        self.keep(snapshot)
        return result


def about_changing(name: str) -> str:
    what = repr(name) if name else "an object"
    return f"they change {what}, which they share. Keep each one's state in local variables"
