"""Walk a program once for a group of examples, which parts at each branch and joins again after."""

import ast
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, repeat
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from treefold._ir.reason import Cause, Reason
from treefold._lockstep.columns import Handle, HandleColumn, Opaque, stacked
from treefold._lockstep.objects import GRAD_MODES, PLAIN, HeldObject, Joining, Lifter, holding
from treefold._lockstep.program import LoweredFunction, PlainCode
from treefold._lockstep.regions import Items, Regions, Untraced
from treefold._lockstep.syntax import Block, If, Jump, Repeat, Statement, With
from treefold._ragged.jagged import Jagged
from treefold._record.builder import CALLS_PER_READ
from treefold._record.recorder import Job
from treefold._state.code import is_framework
from treefold._state.effects import Refused
from treefold._torch.internals import is_called_as_usual, runs_hooks

Group = list[int]
"""Some examples, by their places in the batch, in order."""
Programs = dict[FunctionType, LoweredFunction]
_UNBOUND = object()
_FIXED = PLAIN | {
    Handle,
    HeldObject,
}  # all else is, or shows, a container that the example may change
_MAX_DEPTH, _MAX_PROGRAMS = 24, 256


class Failed(Exception):
    """An example raises an error, or never ends. The tape will say which, and where."""


@dataclass
class _Frame:
    """One call of a function by a group. Each variable has an item for all the batch's examples."""

    program: LoweredFunction
    count: int
    variables: dict[str, list[Any]] = field(default_factory=dict)
    outer: dict[str, object] = field(default_factory=dict)
    jumps: dict[type, Group] = field(default_factory=lambda: defaultdict(list))

    def get(self, name: str, group: Group) -> Items:
        own = self.variables.get(name) or [_UNBOUND] * self.count
        items = own[:] if len(group) == self.count else [own[i] for i in group]
        if object in map(type, items):
            raise Failed
        return items

    def put(self, name: str, group: Group, items: Items) -> None:
        if len(group) == self.count:
            self.variables[name] = list(items)
            return
        own = self.variables.setdefault(name, [_UNBOUND] * self.count)
        for example, x in zip(group, items, strict=True):
            own[example] = x


@dataclass
class _Run:
    """The statements that wait to run as one region, with the lookups that they are given."""

    statements: list[Statement] = field(default_factory=list)
    loads: set[str] = field(default_factory=set)
    stores: set[str] = field(default_factory=set)
    looked_up: dict[tuple[Statement, str], Items] = field(default_factory=dict)
    takes_containers: bool = False
    """Whether any is given a container, which a function that it calls may turn out to change."""

    def must_precede(self, statement: Statement, takes_containers: bool) -> bool:
        """Tell whether a later statement, which reads none of their results, must still wait."""
        is_apart = self.loads.isdisjoint(statement.stores) and self.stores.isdisjoint(
            statement.stores
        )
        return not is_apart or (takes_containers and self.takes_containers)


class Walker:
    """Runs one batch. It raises `Refused` or `Failed` to give that up, having changed nothing."""

    def __init__(self, job: Job, programs: Programs, lifter: Lifter, count: int) -> None:
        self._programs, self._lifter, self._count = programs, lifter, count
        self._store, self._tally = lifter.store, job.executor.tally
        self._regions, self._stack = Regions(job, lifter), list[object]()
        self._turns_left = (job.max_calls or math.inf) / CALLS_PER_READ

    def call(self, callee: object, group: Group, calls: Sequence[tuple[Any, Any]]) -> Items:
        """Step through a function, given each example's arguments and keywords for it."""
        function, owner = _opened(callee)
        if (key := (function, id(owner))) in self._stack or len(self._stack) > _MAX_DEPTH:
            raise Refused(Reason(Cause.MANY_KINDS, f"calls {function.__name__} recursively"))
        program = self._programs.get(function)
        if program is None or program.code is not function.__code__:
            if len(self._programs) >= _MAX_PROGRAMS:  # a model may be given ever new functions
                self._programs.clear()
            program = self._programs[function] = LoweredFunction(function)
        frame, bind = _Frame(program, self._count), program.binder(self._lifter.shared)
        first = () if owner is None else (self._lifter.shared(owner),)
        values = zip(*[bind(*first, *args, **kwargs) for args, kwargs in calls], strict=True)
        for name, items in zip(program.parameters, values, strict=True):
            frame.put(name, group, items)
        self._stack.append(key)
        self._block(program.body, frame, group)
        self._stack.pop()
        return frame.get("return", group)

    def _block(self, block: Block, frame: _Frame, group: Group) -> Group:
        """Run a block, and return the examples that come to its end."""
        run = _Run()
        for node in block:
            if not group:
                break
            if isinstance(node, Statement):
                run = self._statement(node, run, frame, group)
                continue
            run = self._flush(run, frame, group)
            if isinstance(node, If):
                yes, no = _parted(frame.get(node.test, group), group)
                ends = self._block(node.body, frame, yes) + self._block(node.orelse, frame, no)
                group = group if len(ends) == len(group) else sorted(ends)
            elif isinstance(node, Repeat):
                group = self._loop(node, frame, group)
            elif isinstance(node, With):
                group = self._within(node, frame, group)
            else:
                group = _jump(node, frame, group)
        self._flush(run, frame, group)
        return group

    def _loop(self, loop: Repeat, frame: _Frame, group: Group) -> Group:
        outer = frame.jumps.pop(ast.Break, []), frame.jumps.pop(ast.Continue, [])
        iterators = (
            dict(zip(group, map(iter, frame.get(loop.items, group)), strict=True))
            if loop.items
            else None
        )
        ended: Group = []
        while group:
            self._turns_left -= 1
            if self._turns_left < 0:
                raise Failed
            if iterators is None:
                self._block(loop.head, frame, group)
                group, done = _parted(frame.get(loop.variable, group), group)
            else:
                items = [next(iterators[i], _UNBOUND) for i in group]
                frame.put(loop.variable, group, items)
                group, done = _parted([x is not _UNBOUND for x in items], group)
            ended += done
            group = self._block(loop.body, frame, group)
            if continued := frame.jumps.pop(ast.Continue, None):
                group = sorted(group + continued)
        broken = frame.jumps.pop(ast.Break, [])
        frame.jumps[ast.Break], frame.jumps[ast.Continue] = outer
        return sorted(self._block(loop.orelse, frame, sorted(ended)) + broken)

    def _within(self, node: With, frame: _Frame, group: Group) -> Group:
        given, *others = {id(x): x for x in frame.get(node.manager, group)}.values()
        manager = holding(given).value if type(given) is HeldObject and not others else None
        if (mode := type(manager)) not in GRAD_MODES:
            raise Refused(Reason(Cause.OTHER, "has a `with` that does more than switch gradients"))
        with torch.set_grad_enabled(mode is torch.enable_grad):
            return self._block(node.body, frame, group)

    def _statement(self, statement: Statement, run: _Run, frame: _Frame, group: Group) -> _Run:
        """Run a statement as Python if that can be done, or else add it to those that wait."""
        containers = [
            name
            for name in statement.loads
            if name not in run.stores and not _FIXED.issuperset(map(type, frame.get(name, group)))
        ]
        if statement.waits or statement.written in containers:
            run = self._flush(run, frame, group)
        found = None
        if statement.may_be_plain and run.stores.isdisjoint(statement.loads):
            found = self._try_plain(statement, frame, group)
        if found is not None and run.must_precede(statement, bool(containers)):
            return self._statement(statement, self._flush(run, frame, group), frame, group)
        if found is not None:
            for name, items in zip(statement.stores, found, strict=True):
                frame.put(name, group, items)
            return run
        if statement.parts:
            self._flush(run, frame, group)
            self._block(statement.parts, frame, group)
            return _Run()
        self._look_up(statement, run, frame, group)
        run.statements.append(statement)
        run.loads.update(statement.loads)
        run.stores.update(statement.stores)
        run.takes_containers |= bool(containers)
        self._store.is_current = False
        return run

    def _evaluate(
        self, code: PlainCode, frame: _Frame, group: Group
    ) -> list[tuple[Any, ...]] | None:
        """Run code on each example's stand-ins. Return None if that fails for any."""
        program, columns = frame.program, list[Any]()
        for name in code.names:
            if name in program.variables:
                columns.append(frame.get(name, group))
                continue
            if name not in frame.outer:
                frame.outer[name] = self._lifter.named(name, program.outer(name))
            columns.append(repeat(frame.outer[name], len(group)))
        self._tally.statements += len(group)
        try:
            return (
                list(map(code.function, *columns)) if columns else [code.function() for _ in group]
            )
        except Exception:
            return None

    def _try_plain(self, statement: Statement, frame: _Frame, group: Group) -> list[Items] | None:
        self._store.may_join = statement.waits and not statement.iterates
        rows = self._evaluate(frame.program.plain(statement), frame, group)
        self._store.may_join = False
        if rows is None:
            return None
        try:
            return [
                self._joined(x) if Joining in map(type, x) else x for x in zip(*rows, strict=True)
            ]
        except Opaque:
            return None

    def _joined(self, items: Sequence[Joining]) -> Items:
        """Stack, concatenate or add up each example's list of tensors."""
        if set(map(type, items)) != {Joining} or len({id(x._function) for x in items}) > 1:
            raise Opaque
        function, lists = items[0]._function, [x._members for x in items]
        x, numbers = stacked(self._store, lists, joins=function is torch.cat)
        if function is sum and x.dtype not in (torch.float32, torch.float64):
            raise Opaque  # added one by one, it would have another dtype, or round far more
        if function is sum:
            x = Jagged.stacked(x.padded(x.shapes.varying).sum(1))
        self._tally.regions += 1
        return HandleColumn(self._store, x, numbers).values()

    def _look_up(self, statement: Statement, run: _Run, frame: _Frame, group: Group) -> None:
        """Take out of containers and objects the parts that a statement needs, for its trace."""
        done: list[str] = []
        for root, text, code in frame.program.lookups(statement):
            if any(text in x for x in done) or not run.stores.isdisjoint(code.names):
                continue
            x = frame.get(root, group[:1])[0]
            is_whole = (
                type(x) is Handle
                or type(x) in PLAIN
                or (type(x) is HeldObject and callable(holding(x).value))
            )
            rows = None if is_whole else self._evaluate(code, frame, group)
            if rows and all(
                type(x) is HeldObject or not callable(x) for (x,) in rows
            ):  # no list's method
                run.looked_up[statement, text] = [x for (x,) in rows]
                done.append(text)

    def _flush(self, run: _Run, frame: _Frame, group: Group) -> _Run:
        """Run the statements that wait: as one trace, or else each by itself, or else in parts."""
        if not run.statements:
            return run
        self._store.is_current = True
        if (reason := self._try_region(run, frame, group)) is None:
            return _Run()
        statement, *others = run.statements
        if others:
            for statement in run.statements:
                self._block([statement], frame, group)
        elif not statement.is_atomic:
            self._block(frame.program.parts(statement), frame, group)
        else:
            self._step_into(statement, frame, group, reason)
        return _Run()

    def _try_region(self, run: _Run, frame: _Frame, group: Group) -> Reason | None:
        """Run statements as one trace, or return why that cannot be done."""
        statements = tuple(run.statements)
        assigned = {name for x in statements for name in x.stores if name != x.written}
        in_place = []
        for name in dict.fromkeys(x.written for x in statements if x.written in x.stores):
            if name not in assigned and Handle in (
                classes := set(map(type, frame.get(name, group)))
            ):
                in_place.append(name)
                if len(classes) > 1:  # `+=` changes some examples' tensors, and others' variables
                    is_tensor = [type(x) is Handle for x in frame.get(name, group)]
                    for part in _parted(is_tensor, group):
                        self._block(list(statements), frame, part)
                    return None
        region = frame.program.region(statements, tuple(run.looked_up), tuple(in_place))
        if region.failure is None:
            columns = [*(frame.get(x, group) for x in region.inputs), *run.looked_up.values()]
            try:
                outputs = self._regions.run(region, columns, group)
            except Untraced as error:
                region.failure = error.reason
            except Refused as refusal:
                raise Refused(_placed(refusal.reason, frame.program, statements[0])) from None
            else:
                for name, items in zip(region.outputs, outputs, strict=True):
                    frame.put(name, group, items)
        return region.failure

    def _step_into(self, statement: Statement, frame: _Frame, group: Group, reason: Reason) -> None:
        """Run a call that cannot be traced by walking the function that it calls."""
        program = frame.program
        refusal = Refused(_placed(reason, program, statement))
        if not ((code := program.call(statement)) and (rows := self._evaluate(code, frame, group))):
            raise refusal
        parts = defaultdict[int, list[int]](list)
        for place, (callee, _, _) in enumerate(rows):
            parts[id(callee)].append(place)
        for places in parts.values():
            callee, own = rows[places[0]][0], [group[i] for i in places]
            if type(callee) is not HeldObject or not _can_open(holding(callee).value):
                raise refusal
            results = self.call(holding(callee).value, own, [rows[i][1:] for i in places])
            values = zip(*map(program.assignment(statement), results), strict=True)
            for name, items in zip(statement.stores, values, strict=True):
                frame.put(name, own, items)


def _placed(reason: Reason, program: LoweredFunction, statement: Statement) -> Reason:
    """Give a reason the line of a statement, unless it names one already."""
    has_line = reason.line or " at " in reason.what
    return reason if has_line else reason._replace(line=program.line(statement))


def _parted(tests: Items, group: Group) -> tuple[Group, Group]:
    """Return the examples for which a test holds, and the others."""
    truths = list(map(bool, tests))
    if all(truths):
        return group, []
    return [*compress(group, truths)], [i for i, x in zip(group, truths, strict=True) if not x]


def _jump(jump: Jump, frame: _Frame, group: Group) -> Group:
    if jump.kind is ast.Raise:
        raise Failed
    if jump.kind is ast.Return:
        frame.put("return", group, frame.get(jump.result, group))
    else:
        frame.jumps[jump.kind] += group
    return []


def _parts_of(callee: object) -> tuple[object, object]:
    """Return the function that a call runs, and the object that it is a method of, if any."""
    if isinstance(callee, nn.Module) and is_called_as_usual(callee) and not runs_hooks(callee):
        callee = callee.forward
    return (callee.__func__, callee.__self__) if type(callee) is MethodType else (callee, None)


def _can_open(callee: object) -> bool:
    function = _parts_of(callee)[0]
    is_container = isinstance(callee, nn.Sequential)
    return type(function) is FunctionType and (
        is_container or not is_framework(function.__module__)
    )


def _opened(callee: object) -> tuple[FunctionType, object]:
    if not _can_open(callee):
        raise Refused(Reason(Cause.OTHER, "is no function of Python's, or has hooks"))
    return _parts_of(callee)  # type: ignore[return-value]
