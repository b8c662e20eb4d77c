"""Save what some places hold, to see later what has changed and to undo that.

>>> state = {"log": ["start"]}
>>> before = Snapshot.of(Purpose.EXAMPLES, [state])
>>> state["log"].append("step")
>>> print(*map(before.name, before.changes()))
['log']
>>> before.undo(before.changes())
>>> state
{'log': ['start']}
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from treefold._state.code import is_standard
from treefold._state.conditions import Test, all_hold
from treefold._state.places import MISSING, Array, Condition, Contents, Place
from treefold._state.reach import Reach
from treefold._state.tables import Slots, VariableTable
from treefold._state.usage import HOOKS, Purpose
from treefold._torch.internals import without_function_modes
from treefold._torch.threads import watch_other_threads


class Change(NamedTuple):
    place: Place[object]
    old: object
    new: object

    @property
    def is_resize(self) -> bool:
        """Whether a large container has changed its length, which even a quick check notices."""
        return _is_resized(self.place, self.old)

    @property
    def leads_elsewhere(self) -> bool:
        return self.place.leads_elsewhere(self.old, self.new)


class Snapshot:
    """The places of a `Reach`, with what each held when it was found or last accepted."""

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self._saved: list[object] = []
        self._sizes: list[int] = []  # of the tables, in which variables may be created
        self._tests: dict[bool, Test] = {}  # by whether they are for the bulk
        self._is_outgrown = False  # whether it has accepted objects that it does not watch
        self._lock = threading.RLock()  # since threads may share a model
        with without_function_modes():
            self._save_new()

    @staticmethod
    def of(purpose: Purpose, roots: Iterable[object]) -> "Snapshot":
        snapshot = Snapshot(Reach(purpose))
        snapshot.add(roots)
        return snapshot

    def copy(self) -> "Snapshot":
        new = Snapshot(Reach(self.reach.purpose))
        new.reach, new._saved, new._sizes = self.reach.copy(), self._saved[:], self._sizes[:]
        new._is_outgrown = self._is_outgrown
        return new

    def of_arrays(self) -> "Snapshot":
        """Return a snapshot of just the numbers in NumPy's arrays, without their owners."""
        new = Snapshot(Reach(self.reach.purpose))
        kept = [x for x in self.items() if type(x[0]) is Array]
        new.reach.places, new._saved = [x for x, _ in kept], [x for _, x in kept]
        return new

    def add(self, roots: Iterable[object]) -> None:
        """Watch all that these objects lead to as well."""
        self._extend(lambda: self.reach.add(roots))

    def add_code(self, code: CodeType, variables: Mapping[str, object]) -> None:
        """Watch all that code with these globals may use as well."""
        self._extend(lambda: self.reach.add_code(code, variables))

    def add_initialised(self) -> None:
        """Watch the lazy modules that have got their weights since they were found."""
        self._extend(self.reach.add_initialised)

    def add_places(self, places: Iterable[Place[object]]) -> None:
        self._extend(lambda: self.reach.places.extend(places))

    def _extend(self, search: Callable[[], None]) -> None:
        with self._lock, without_function_modes():
            self._notice_new_variables()
            search()
            self._save_new()

    def forget(self, places: Iterable[Place[object]]) -> None:
        """Stop watching these places."""
        unwanted = set(places)
        kept = [x for x in self.items() if x[0] not in unwanted]
        self.reach.places, self._saved = [x for x, _ in kept], [x for _, x in kept]
        self._tests.clear()

    def look_often_at(self, is_wanted: Callable[[object], bool]) -> None:
        """Add large data to the quick checks if its holder `is_wanted`. Each is asked once."""
        with self._lock:
            large, self.reach.large = self.reach.large, []
            for place in large:
                if is_wanted(place.holder):
                    place.is_bulk = False
                    self._tests.clear()

    def tensors(self) -> Sequence[Tensor]:
        return self.reach.tensors

    def items(self) -> Iterator[tuple[Place[object], object]]:
        return zip(self.reach.places, self._saved, strict=True)

    def name(self, change: Change) -> str:
        return self.reach.path(change.place.holder, change.place.key)

    def quick_test(self) -> Test:
        """Return a guard that fails once a place outside the bulk changes. None may have yet.

        It takes some 40 ns for each place, so it can guard every call of an operation.
        """
        if False not in self._tests:
            with self._lock, without_function_modes():
                self._tests[False] = all_hold(self._conditions(is_bulk=False))
        return self._tests[False]

    def changes(self, bulk: bool = True) -> list[Change]:
        """Return the changes since the snapshot. Without `bulk`, most bulk places are skipped."""
        found: list[Change] = []
        if not (self._saved or self._sizes):
            return found
        with self._lock, without_function_modes():
            for is_bulk in (True, False)[not bulk :]:
                if (test := self._tests.get(is_bulk)) is None or not test():
                    found = found or self._compare(is_bulk)
        return found

    def can_undo(self, changes: Iterable[Change]) -> bool:
        with self._lock, without_function_modes():
            return all(place.can_put(old) for place, old, _ in changes)

    def undo(self, changes: Iterable[Change]) -> None:
        self._put([(place, old) for place, old, _ in changes])

    def redo(self, changes: Iterable[Change]) -> None:
        self._put([(place, new) for place, _, new in changes])

    def _put(self, items: Sequence[tuple[Place[object], object]]) -> None:
        with self._lock, without_function_modes():
            for place, saved in items:
                place.put(saved)
                if type(place.holder) is OrderedDict or place.key in HOOKS:
                    RemovableHandle.next_id += 1  # by which quick tests know of new hooks

    def accept(self, changes: Sequence[Change]) -> None:
        """Make the new values the saved ones, without searching the objects that they hold."""
        if changes:
            self._is_outgrown = self._is_outgrown or any(x.leads_elsewhere for x in changes)
            new = {place: new for place, _, new in changes}
            self._saved = [new.get(place, old) for place, old in self.items()]
            self._tests.clear()

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Undo the changes that can be undone for the length of a block, and then redo them."""
        changes = [x for x in self.changes() if self.can_undo([x])]
        try:
            self.undo(changes)
            yield
        finally:
            self.redo(changes)

    def renewed(self) -> "Snapshot | None":
        """Accept all changes and return `self`, or None if they call for a new search."""
        changes = self.changes()
        if self._is_outgrown or any(x.leads_elsewhere for x in changes):
            return None
        self.accept(changes)
        return self

    def lasting(self, changes: Iterable[Change]) -> list[Change]:
        """Return the changes whose places have not gone back to their old values."""
        with self._lock, without_function_modes():
            return [x for x in changes if not x.place.holds(x.old)]

    def drop_gradients(self) -> None:
        """Forget the saved `grad` of each weight, so that the snapshot keeps none alive."""
        places = [(x, old) for x, old in self.items() if x.is_gradient and old is not None]
        self.accept([Change(place, old, None) for place, old in places])

    def _save_new(self) -> None:
        reach = self.reach
        if len(reach.places) > len(self._saved) or len(reach.tables) > len(self._sizes):
            self._saved += [place.save() for place in reach.places[len(self._saved) :]]
            self._sizes += [len(table.variables) for table in reach.tables[len(self._sizes) :]]
            self._tests.clear()

    def _notice_new_variables(self) -> None:
        tables = self.reach.tables
        sizes = [len(table.variables) for table in tables]
        if sizes != self._sizes:
            pairs = zip(tables, sizes, self._sizes, strict=True)
            self.reach.watch_new_variables([table for table, new, old in pairs if new != old])
            self._saved += [MISSING] * (len(self.reach.places) - len(self._saved))
            self._sizes = sizes
            self._tests.clear()

    def _compare(self, is_bulk: bool) -> list[Change]:
        """Compare each place with its saved state. If none has changed, rebuild the guard."""
        self._notice_new_variables()
        found = [
            Change(place, old, place.save())
            for place, old in self.items()
            if (is_bulk or not place.is_bulk or _is_resized(place, old)) and not place.holds(old)
        ]
        if not found:
            self._tests[is_bulk] = all_hold(self._conditions(is_bulk))
        return found

    def _conditions(self, is_bulk: bool) -> Iterator[Condition]:
        reach = self.reach
        # Modules have many tables of hooks, nearly all empty, and torch counts the hooks it adds.
        if not is_bulk:
            yield "{0}.next_id == {1}", RemovableHandle, RemovableHandle.next_id
        for place, saved in self.items():
            if (place.is_bulk or _is_without_hooks(place, saved, reach)) is is_bulk:
                yield from place.conditions(saved)
            elif isinstance(place, Contents) and place.is_large:
                yield place.same_size()
        for table in reach.tables:
            if _is_seldom_added_to(table, reach) is is_bulk and type(table.variables) is not Slots:
                yield "len({0}) == {1}", table.variables, len(table.variables)


def _is_resized(place: Place[object], old: Any) -> bool:
    return type(place) is Contents and place.is_large and place.size * len(place.views) != len(old)


def _is_without_hooks(place: Place[object], saved: object, reach: Reach) -> bool:
    """Tell whether a place is a module's empty table of hooks, or the attribute holding one."""
    name = reach.found[id(place.holder)][2] if type(place) is Contents else place.key
    return name in HOOKS and not saved


def _is_seldom_added_to(table: VariableTable, reach: Reach) -> bool:
    if (holder := table.holder) is None:  # an operation's code has run with the globals that exist
        return reach.purpose is Purpose.OPERATION
    is_members = hasattr(type(holder), "_apply") and table.variables is not vars(holder)
    return table.is_bulk or isinstance(holder, type) or is_members


class OtherThreads:
    """Watches which other threads run from now on, since their changes must never be undone."""

    def __init__(self) -> None:
        self._have_run = watch_other_threads()

    def may_have_made(self, changes: Sequence[Change]) -> bool:
        """Tell whether a thread has run meanwhile that can reach any of the changed places."""
        threads = [x for x in self._have_run() if x is not None] if changes else []
        if any(map(_may_run_anything, threads)):
            return True
        reach = Reach(Purpose.EXAMPLES)
        with without_function_modes():
            reach.add([x for thread in threads for x in (type(thread).run, *vars(thread).values())])
        places = {(id(x.holder), x.key) for x in reach.places}
        return any((id(x.place.holder), x.place.key) in places for x in changes)


def _may_run_anything(thread: threading.Thread) -> bool:
    """Tell whether a thread's work is unknown, as for the main thread or one of a pool."""
    target = vars(thread).get("_target")
    return thread is threading.main_thread() or is_standard(getattr(target, "__module__", ""))
