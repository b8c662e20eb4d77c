"""Guard a kind of call against changes in the Python state and torch settings that it reads.

An example may switch a flag, lend a module other weights with `functional_call`, or choose other
kernels with `sdpa_kernel`. A call whose guard fails gets a new kind. Calls run later than they are
made, so each kind's steps put the guarded state back while they run.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor

from treefold._ir.values import Placeholder
from treefold._state.snapshot import Snapshot
from treefold._state.usage import Purpose
from treefold._torch.settings import current_settings, under_settings

Exposure = Callable[[object], bool]
"""Tells whether the examples' own code can reach an object, without going through an operation."""


class Guard:
    def __init__(
        self, snapshot: Snapshot | None, has_settings: bool, is_exposed: Exposure = lambda _: False
    ) -> None:
        """The snapshot has all that the call's code reads, and must be of how things are now."""
        self.snapshot, self._is_exposed = snapshot or _NOTHING, is_exposed
        self.settings = current_settings() if has_settings else None
        self.surely_holds = self._test()
        """The quickest test of all but the settings. It may fail though nothing has changed."""

    @property
    def tensors(self) -> list[Tensor]:
        """Those that the call reads without being given them."""
        return self.snapshot.reach.tensors

    def holds(self) -> bool:
        if not self.surely_holds():
            if self.snapshot.changes(bulk=False):
                return False
            self.surely_holds = self._test()
        return self.settings is None or self.settings == current_settings()

    def follow_snapshot(self) -> None:
        """Call it when the snapshot has grown, since more of the code has run."""
        self.surely_holds = self._test()

    def _test(self) -> Callable[[], bool]:
        """Large data is left out of it only where the examples' own code cannot change that."""
        self.snapshot.look_often_at(self._is_exposed)
        return self.snapshot.quick_test()

    def require_real(self) -> None:
        for place, saved in self.snapshot.items():
            members = getattr(place.holder, "__dict__", {}).get("_parameters", ())
            if isinstance(saved, Placeholder) and place.key in members:
                raise RuntimeError(
                    "an operation's module has been given pending values as its weights. Pass them "
                    "as arguments, or leave the module unmarked."
                )

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.settings:
                stack.enter_context(under_settings(self.settings))
            stack.enter_context(self.snapshot.restored())
            yield


_NOTHING = Snapshot.of(Purpose.OPERATION, ())
NO_GUARD = Guard(None, False)
