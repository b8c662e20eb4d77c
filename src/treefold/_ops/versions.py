"""Keep a traced function's traces apart by the state of all that its code reads.

A trace holds only while every flag, number, array and weight that its Python looked at is as it
was. Each such state is a version of the function, with traces of its own.
"""

from collections.abc import Hashable
from typing import Any

from treefold._ir.reason import Cause, Reason
from treefold._ops.probe import reads_of
from treefold._ops.target import Target, identity
from treefold._state.snapshot import Snapshot

_MAX_VERSIONS = 4
_MAX_FUNCTIONS, _RECENT = 256, 8  # beyond so many, those unused for so many batches are dropped
_TRACING_COST, _MAX_DEBT = 4, 24  # in the batches that repay it


class Version:
    """What is known of a traced function for one state of what it reads."""

    def __init__(self, snapshot: Snapshot, obstacle: Reason | None = None) -> None:
        self.snapshot = snapshot
        self.obstacle = obstacle
        """Why it is not traced at all for now, if so."""
        self.effect = ""
        """What it was last seen to do besides returning a value, if anything."""
        self.traces: dict[Hashable, Any] = {}
        """A store for `Memory`."""
        self.tries: list[tuple[str, ...]] = []
        """For each try at tracing it, the strings among its arguments."""


class Versions:
    """The latest versions of one traced function."""

    def __init__(self, target: Target) -> None:
        self._target, self._versions = target, list[Version]()
        self.last_used = 0
        """The `TracedFunctions.clock` of the last batch that called it."""
        self._debt = 0
        """How often it has had to be traced again lately. Past a limit, it is not traced."""

    def current(self, is_new_batch: bool) -> Version:
        for version in self._versions:
            if not version.snapshot.changes():
                self._debt = max(self._debt - is_new_batch, 0)
                if self._debt or not version.obstacle:
                    return version
                self._versions.clear()
                break
        else:
            self._debt = min(self._debt + _TRACING_COST * bool(self._versions), _MAX_DEBT)
        if self._debt < _MAX_DEBT and not any(x.obstacle for x in self._versions):
            self._versions = [Version(reads_of(self._target)), *self._versions][:_MAX_VERSIONS]
        else:
            self._versions = [self._suspended(self._versions[0])]
        return self._versions[0]

    @staticmethod
    def _suspended(last: Version) -> Version:
        """One that is not traced, and only watches for what it reads to come to rest."""
        snapshot = last.snapshot if last.obstacle else last.snapshot.copy()
        changes = snapshot.changes()
        snapshot.accept(changes)
        cause = f"uses {snapshot.name(changes[0])!r}, which keeps changing"
        reason = Reason(Cause.EFFECT, last.effect) if last.effect else None
        return Version(snapshot, last.obstacle or reason or Reason(Cause.CHANGING_STATE, cause))


class TracedFunctions:
    """The versions of each of a model's traced functions. Examples may make ever new functions."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Versions] = {}  # in the order of their last use
        self.clock = 0
        """Counts the batches."""

    def versions_of(self, target: Target) -> Versions:
        """Return a function's versions, and count it as used in this batch."""
        known, key = self._known, identity(target.function)
        versions = known[key] = known.pop(key) if key in known else Versions(target)
        versions.last_used = self.clock
        while len(known) > _MAX_FUNCTIONS:
            if known[oldest := next(iter(known))].last_used > self.clock - _RECENT:
                break
            del known[oldest]
        return versions
