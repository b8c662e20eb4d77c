"""What all kinds of recorded call have in common: a target, a pattern and a guard.

An example may switch a flag, lend a module other weights with `functional_call`, or choose other
kernels with `sdpa_kernel`. A call whose guard fails gets a new kind. Calls run later than they are
made, so each kind's steps put the guarded state back while they run.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Self

from torch import Tensor

from treefold._ir.outline import Outline
from treefold._ir.pattern import Details, Erased
from treefold._ir.signature import Kind, Signature
from treefold._ir.structure import Structure, statics
from treefold._ir.values import Placeholder, changed_after_recording
from treefold._ops.target import Target
from treefold._state.snapshot import Snapshot
from treefold._state.usage import Purpose
from treefold._torch.calls import Func
from treefold._torch.internals import version
from treefold._torch.mode import Mode
from treefold._torch.settings import current_settings, under_settings


class Guard:
    """Holds while the snapshot's state, which must be current, and torch's settings are unchanged.

    `is_exposed` tells whether the examples' own code can reach an object without an operation.
    """

    def __init__(
        self,
        snapshot: Snapshot | None,
        has_settings: bool,
        is_exposed: Callable[[object], bool] = lambda _: False,
    ) -> None:
        self.snapshot, self._is_exposed = snapshot or NOTHING, is_exposed
        self.settings = current_settings() if has_settings else None
        self.follow_snapshot()

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors that the call reads without being given them."""
        return self.snapshot.reach.tensors

    def holds(self) -> bool:
        if not self.surely_holds():
            if self.snapshot.changes(bulk=False):
                return False
            self.follow_snapshot()
        return self.settings is None or self.settings == current_settings()

    def follow_snapshot(self) -> None:
        """Make `surely_holds` anew, as is needed when the snapshot has grown."""
        # Large data is left out only where the examples' own code cannot change it.
        self.snapshot.look_often_at(self._is_exposed)
        self.surely_holds = self.snapshot.quick_test()
        """The quickest test of all but the settings. It may fail though nothing has changed."""

    def for_backward(self, snapshot: Snapshot) -> "Guard":
        """Return a guard of these settings and a snapshot, which does not lead to the model."""
        new = copy.copy(self)
        # Only the model could tell what is exposed, so all counts as that.
        new.snapshot, new._is_exposed, new.surely_holds = snapshot, lambda _: True, lambda: False
        return new

    def require_real(self) -> None:
        """Raise if a module that the call reads has pending values as its parameters."""
        for place, saved in self.snapshot.items():
            members = getattr(place.holder, "__dict__", {}).get("_parameters", ())
            if isinstance(saved, Placeholder) and place.key in members:
                raise RuntimeError(
                    "an operation's module has been given pending values as its weights. Pass them "
                    "as arguments, or leave the module unmarked."
                )

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Open a block in which the guarded state and settings are as they were at the call."""
        settings = under_settings(self.settings) if self.settings else nullcontext()
        with settings, self.snapshot.restored():
            yield


NOTHING = Snapshot.of(Purpose.OPERATION, ())
NO_GUARD = Guard(None, False)


class CallKind(Kind):
    """A kind of call that examples make. `title` gives a target's name, when one is needed."""

    guard = NO_GUARD
    is_automatic = False
    is_region = False
    """Whether it is a run of statements, which is traced however small it is."""
    outline: Outline | None = None
    """For a traced function that takes or gives objects, the outline of its arguments."""
    _for_backward: "CallKind | None" = None

    def __init__(
        self, target: Target, pattern: Structure, mode: Mode, title: Callable[[Target], str]
    ) -> None:
        self.target, self.pattern, self.mode, self._title = target, pattern, mode, title
        self.statics = [x for x in statics(pattern) if type(x) is not Erased]
        self.shared = [x for x in self.statics if isinstance(x, Tensor)]
        """The tensors among its arguments that are not stacked."""
        self._versions = list(map(version, self.shared))
        self.signatures: dict[Details, Signature[Self]] = {}
        """The signatures of this kind that a recorder has put on its tape."""

    @property
    def name(self) -> str:
        return self._title(self.target)

    @property
    def function(self) -> Func:
        """What to call with the arguments that the pattern describes."""
        return self.target.function

    def require_unchanged(self) -> None:
        """Raise if a shared argument was written to between the call and its step."""
        for tensor, before in zip(self.shared, self._versions, strict=True):
            if version(tensor) != before:
                raise changed_after_recording(tensor)

    def for_backward(self, signature: "Recorded") -> "Recorded":
        if self._for_backward is None:
            self._for_backward = self._apart_from_model(self.guard.snapshot)
        return signature.of_kind(self._for_backward)

    def _apart_from_model(self, snapshot: Snapshot) -> Self:
        """Return a copy that guards this snapshot, and has forgotten the model's names."""
        new = copy.copy(self)
        new._title, new.signatures = lambda _: "an operation", {}
        new.guard = self.guard.for_backward(snapshot)
        return new

    def undone(self) -> AbstractContextManager[None]:
        """Open a block in which steps leave no change in Python's state."""
        return nullcontext()


Recorded = Signature[CallKind]
"""The signature of a call that an example has made."""
