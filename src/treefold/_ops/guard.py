"""Guard a kind of call against changes in the Python state and torch settings that it reads.

An example may switch a flag, lend a module other weights with `functional_call`, or choose other
kernels with `sdpa_kernel`. A call whose guard fails gets a new kind. Calls run later than they are
made, so each kind's steps put the guarded state back while they run.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from torch import Tensor

from treefold._ir.values import Placeholder
from treefold._state.snapshot import Snapshot
from treefold._state.usage import Purpose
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
        self.snapshot, self._is_exposed = snapshot or _NOTHING, is_exposed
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


_NOTHING = Snapshot.of(Purpose.OPERATION, ())
NO_GUARD = Guard(None, False)
