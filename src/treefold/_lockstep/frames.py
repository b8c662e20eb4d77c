"""The state of one function's calls by a group, and its statements as Python on stand-ins."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch

from treefold._ir.reason import Cause, Reason
from treefold._lockstep.columns import can_stack, stacked, summed
from treefold._lockstep.handles import Opaque, Tensors
from treefold._lockstep.levels import Level
from treefold._lockstep.objects import Joining, Lifter, is_constant
from treefold._lockstep.program import LoweredFunction, PlainCode
from treefold._lockstep.syntax import Repeat, Statement
from treefold._lockstep.variables import Group, Local, Same, Vector, each_of, first_of, vector_of
from treefold._ragged.arrays import Ints, ints
from treefold._run.tally import Tally
from treefold._state.effects import Refused

Look = Callable[[], bool]
"""Raises if shared state has changed, and tells whether plain code could change any."""


class Frame:
    """The calls of one function by some examples."""

    def __init__(
        self, program: LoweredFunction, lifter: Lifter, tally: Tally, level: Level | None
    ) -> None:
        self.program, self._lifter, self.tally, self.level = program, lifter, tally, level
        self.variables = defaultdict[str, Local](Local)
        self.outer: dict[str, Same] = {}
        """The stand-ins for the names that are not local."""
        self.jumps = defaultdict[type, list[Group]](list)
        """The examples that have come to a `break`, a `continue` or a `return`."""
        self.may_forget = True
        self.modes: dict[str, type] = {}
        """For each `with`, the class of its manager."""
        self.appended: dict[str, list[tuple[Ints, list[object]]]] = {}
        """For each list of turns that run abreast, its new items, with the turn that gave each."""
        self.parked: dict[Repeat, Group] = {}
        """In a stream, the examples that wait at the start of a loop for the next round."""
        self.callees: dict[Statement, dict[Hashable, Frame]] = {}
        """For a statement, the frames of its callees in which examples are parked."""

    @property
    def has_parked(self) -> bool:
        return bool(self.parked or self.callees)

    def afresh(self) -> "Frame":
        """Return a frame of the same function, without any variables."""
        new = Frame(self.program, self._lifter, self.tally, self.level)
        new.outer = self.outer
        return new

    def get(self, name: str, group: Group) -> Vector:
        if name in self.program.variables:
            return self.variables[name].get(group)
        if name not in self.outer:
            self.outer[name] = Same(self._lifter.named(name, self.program.outer(name)))
        return self.outer[name]

    def assign(self, statement: Statement, group: Group, found: Vector) -> None:
        """Store what a statement's plain code has given."""
        if len(names := statement.stores) <= 1:
            vectors = [found] * len(names)
        elif type(found) is Same:
            vectors = list(map(Same, found.value))
        else:
            vectors = list(map(list, zip(*found, strict=True)))  # type: ignore[misc]
        for name, x in zip(names, vectors, strict=True):
            self.variables[name].put(group, vector_of(x) if type(x) is list else x)

    def forget(self, group: Group, kept: frozenset[str] = frozenset()) -> None:
        """Let go of these examples' values, but for those of some variables."""
        for name, variable in self.variables.items() if group else ():
            if name not in kept:
                variable.forget(group)

    def evaluate(
        self, code: PlainCode, group: Group, changes: bool = False, look: Look | None = None
    ) -> Vector | None:
        """Run code on each example's stand-ins. Return None if that fails for any.

        Code that `changes` a container must not have run for some examples then. `look` is called
        after each example.
        """
        vectors, found = [self.get(name, group) for name in code.names], list[object]()
        classes = set(map(type, vectors))
        try:
            if not changes and (Tensors in classes or list not in classes):  # most such tries fail
                first = code.function(*map(first_of, vectors))
                if classes <= {Same} and is_constant(first):
                    return Same(first)
            self.tally.statements += (count := len(group))
            columns = [
                repeat(x[0], count) if type(x) is Same else each_of(x, count) for x in vectors
            ]
            results = map(code.function, *columns) if columns else (code.function() for _ in group)
            for result in results if look else ():
                found.append(result)
                if not look():  # type: ignore[misc]
                    break
            found += results
        except Exception:
            if found and changes:
                raise Refused(Reason(Cause.OTHER, "changes containers of several kinds")) from None
            return None
        return found

    def try_plain(
        self, statement: Statement, group: Group, changes: bool, look: Look | None = None
    ) -> Vector | None:
        """Run a statement as Python, and return what `assign` takes, or None if that fails."""
        if statement.copies:
            return self.get(statement.copies, group)
        store = self._lifter.store
        self.tally.tests += len(group) * (statement.waits and not statement.iterates)
        try:
            if statement.reads and type(x := self.get(statement.reads, group)) is Tensors:
                return x.items()
            store.may_ask = statement.waits and not statement.iterates
            found = self.evaluate(self.program.plain(statement), group, changes, look)
            if store.may_ask and type(found) is list and Joining in map(type, found):
                return self._joined(found)
            return found
        except Opaque:
            return None
        finally:
            store.may_ask = False

    def _joined(self, items: Sequence[Any]) -> Tensors:
        """Stack, concatenate or add up each example's list of tensors."""
        if set(map(type, items)) != {Joining} or len({id(x._function) for x in items}) > 1:
            raise Opaque
        function, counts = items[0]._function, ints([len(x._members) for x in items])
        members = Tensors.of([x for item in items for x in item._members])
        if members is None:
            raise Opaque
        return self.joined(function, members, counts)

    def joined(self, function: object, members: Tensors, counts: Ints) -> Tensors:
        """Apply `torch.stack`, `torch.cat` or `sum` to each so many of the members."""
        if members.columns[0].is_group:
            raise Opaque
        column, store, joins = members.gathered(), self._lifter.store, function is torch.cat
        # Added one by one, a sum would have another dtype, or round far more.
        is_exact = function is not sum or column.jagged.dtype in (torch.float32, torch.float64)
        is_followed = torch.is_grad_enabled() or not column.jagged.requires_grad
        if not (is_exact and is_followed and can_stack(column.jagged.shapes, joins)):
            raise Opaque
        self.tally.regions += 1
        columns = store.apply(partial(stacked, counts, joins), column)
        return Tensors(store.apply(summed, *columns) if function is sum else columns)
