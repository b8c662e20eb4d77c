"""Walk a program once for a group of examples, which parts at each branch and joins again after.

In a stream, a *round* is one walk. Each loop then takes only a few turns, and parks the examples
that are still in it. The next round's new examples join them there.
"""

import ast
import math
import sys
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import compress, product, repeat
from operator import is_not
from typing import Any

import numpy as np
import torch

from treefold._ir.containers import leaves
from treefold._ir.outcome import NeedsLoop
from treefold._ir.reason import Cause, Reason
from treefold._journal import current
from treefold._lockstep.abreast import InOrder, StartAgain, Turns, require_small
from treefold._lockstep.arguments import Untraced
from treefold._lockstep.attributes import Attributes
from treefold._lockstep.callees import Programs
from treefold._lockstep.entries import Bound, Callee, Entry, entries_of
from treefold._lockstep.frames import Frame
from treefold._lockstep.gradients import on_graph, works_on_graph
from treefold._lockstep.handles import Handle, Opaque, Tensors
from treefold._lockstep.independence import Roles
from treefold._lockstep.levels import Level, owners_at
from treefold._lockstep.objects import GRAD_MODES, Closure, HeldObject, Lifter, holding, is_constant
from treefold._lockstep.outside import Call, RealCalls
from treefold._lockstep.regions import Regions
from treefold._lockstep.runs import Run
from treefold._lockstep.scans import body_of, scan
from treefold._lockstep.siblings import Sibling, Siblings, is_map, mapped
from treefold._lockstep.syntax import Block, Define, If, Jump, Repeat, Statement, With
from treefold._lockstep.variables import (
    NOBODY,
    Failed,
    Group,
    Same,
    Vector,
    each_of,
    joined_groups,
    vector_of,
)
from treefold._ops.context import switched
from treefold._pause.runner import is_deep
from treefold._ragged.arrays import Ints, ints
from treefold._record.builder import CALLS_PER_READ
from treefold._record.recorder import Job
from treefold._state.effects import Refused

_END = object()
_TURNS_TO_FORGET = 8
_FRAMES_TO_TRACE = 250  # of Python's stack, which calls must leave free
_STEPS_TO_WIDEN = 2  # what it costs to give the turns their values, and to join their results
_MAX_WASTED_STEPS = 8  # by one loop in one batch
_CALLS_PER_FRAME, _MAX_WASTED_CALLS = 4, 128  # of recursion, counted as calls on a tape
_RETURN = "return"  # the variable that holds a function's result


class Walker:
    """Runs examples. It raises `Refused` or `Failed` to give them up.

    Without an `outside`, no code runs for real. With a number of `turns`, it walks in rounds.
    """

    def __init__(
        self, programs: Programs, lifter: Lifter, outside: RealCalls | None, turns: float = math.inf
    ) -> None:
        self._programs, self._lifter, self._outside, self._turns = programs, lifter, outside, turns
        lifter.assigned = programs.attributes
        self._run, self._stack, self._turns_taken = self._new_run(), list[Hashable](), 0
        self._roots: dict[Hashable, Frame] = {}
        self._defining = weakref.WeakSet[Frame]()  # which their own closures keep alive
        self._level: Level | None = None
        self._siblings = Siblings()  # of the innermost frame
        self._regions_run, self._spared, self._spared_calls = 0, Counter[Repeat](), 0
        self.attributes = Attributes(outside.is_reached if outside else lambda _: True)
        self.cancelled: set[int] = set()
        """Parked examples that are to go no further."""

    def _new_run(self) -> Run:
        return Run(bool(self._programs.attributes))  # through which a callee may reach containers

    def walk(
        self, job: Job, regions: Regions, function: object, group: Group, calls: Sequence[Call]
    ) -> list[tuple[Group, Vector]]:
        """Start these examples, go on with the parked ones, and return those that have ended."""
        self._tally, self._regions = job.executor.tally, regions
        self._max_turns = (job.max_calls or math.inf) / CALLS_PER_READ
        if isinstance(opened := self._programs.open(function), Reason):
            raise Refused(opened)
        starting = [Entry(opened, None, group, calls).bound(self._lifter, None)] if group else []
        ended = self._call(self._roots, starting)
        self._turns_taken *= not ended
        return ended

    def close(self) -> None:
        """Free the variables that closures hold, without waiting for the cycle collector."""
        for frame in list(self._defining):
            frame.variables.clear()

    def _call(
        self, frames: dict[Hashable, Frame], starting: Sequence[Bound]
    ) -> list[tuple[Group, Vector]]:
        """Step through some functions, and through the `frames` in which examples are parked."""
        groups = dict.fromkeys(frames, NOBODY)
        for callee, group, variables in starting:
            self._require_worth_entering(callee, group)
            if callee.program.assigned and self._outside is None:
                raise Refused(Reason(Cause.EFFECT, "assigns to an attribute in a stream"))
            if self._programs.learn(callee.program.assigned):
                raise StartAgain
            if callee not in frames:
                frames[callee] = Frame(callee.program, self._lifter, self._tally, self._level)
            for name, vector in variables.items():
                frames[callee].variables[name].put(group, vector)
            groups[callee] = groups.get(callee, NOBODY) | group
        return [x for key, group in groups.items() if (x := self._through(frames, key, group))[0]]

    def _require_worth_entering(self, callee: Callee, group: Group) -> None:
        """Leave to the tape a recursion that is too deep, or whose groups are too small."""
        is_recursive = callee in self._stack
        self._spared_calls += is_recursive * (len(group) - _CALLS_PER_FRAME)
        may_recurse = self._programs.may_recurse and self._outside is not None
        is_wasteful = is_recursive and not (may_recurse and self._spared_calls > -_MAX_WASTED_CALLS)
        if is_wasteful or is_deep(sys.getrecursionlimit() - _FRAMES_TO_TRACE):
            what = f"calls {callee.program.function.__name__} recursively"
            raise Refused(Reason(Cause.MANY_KINDS, what))

    def _through(
        self, frames: dict[Hashable, Frame], key: Any, group: Group
    ) -> tuple[Group, Vector]:
        """Walk one frame, and return the examples that have left it, with their results."""
        frame, turns = frames[key], self._turns
        frame.outer, frame.tally = {}, self._tally
        if frame.program.has_closures and self._stack:  # which may outlive the call
            self._turns = math.inf
        self._stack.append(key)
        with nullcontext() if key[-1] is None else torch.set_grad_enabled(key[-1]):
            self._block(frame.program.body, frame, group)
        self._stack.pop()
        ended, self._turns = joined_groups(frame.jumps.pop(ast.Return, ()), group), turns
        results = frame.variables[_RETURN].get(ended) if ended else []
        if frame.has_parked:
            frame.forget(ended)
        else:
            del frames[key]
        return ended, results

    def _block(self, block: Block, frame: Frame, group: Group) -> Group:
        """Run a block, and return the examples that come to its end."""
        group = self._branch(block, frame, group)
        self._join(frame, group)
        return group

    def _branch(self, block: Block, frame: Frame, group: Group) -> Group:
        """Do the same, but leave calls waiting for siblings."""
        group = self._nodes(block, frame, group)
        self._flush(frame, group)
        return group

    def _nodes(self, block: Block, frame: Frame, group: Group) -> Group:
        """Do the same, but leave the last statements waiting too."""
        for node in block:
            if not (group or frame.has_parked):
                break
            if type(node) is Statement:
                group = self._statement(node, frame, group)
                continue
            self._flush(frame, group)
            if self._siblings and (type(node) is not If or self._siblings.assign([node.test])):
                self._join(frame, group)
            if type(node) is If:
                yes, no = _parted(frame, node.test, group)
                ends = self._branch(node.body, frame, yes), self._branch(node.orelse, frame, no)
                group = joined_groups(ends, group) if all(ends) else ends[0] or ends[1]
            elif type(node) is Repeat:
                group = self._repeat(node, frame, group)
            elif type(node) is With:
                group = self._within(node, frame, group)
            elif type(node) is Define and group:
                self._defining.add(frame)
                frame.variables[node.name].put(
                    group, Same(Closure(frame.program.inner(node), frame))
                )
            elif type(node) is Jump and group:
                group = _jump(node, frame, group)
        return group

    def _repeat(self, loop: Repeat, frame: Frame, group: Group) -> Group:
        may_start_again = self._outside is not None  # which a stream cannot
        if loop.is_in_order or not (may_start_again and (roles := frame.program.roles(loop))):
            if may_start_again and self._scanned(loop, frame, group):
                return self._block(loop.orelse, frame, group)
            return self._loop(loop, frame, group)
        with _or_in_order(loop):
            self._abreast(loop, roles, frame, group)
        return self._block(loop.orelse, frame, group)

    def _scanned(self, loop: Repeat, frame: Frame, group: Group) -> bool:
        """Run a loop as a scan if that can be done, and tell whether it was."""
        is_usual = loop.may_scan and self._level is None and self._turns == math.inf
        if not (is_usual and self._regions.may_scan):
            return False
        if (body := body_of(loop)) is None:
            loop.may_scan = False
            return False
        try:
            return scan(loop, body, frame, group, self._regions)
        except (Refused, NeedsLoop, Exception):  # which may have taken items from an iterator
            loop.may_scan = False
            raise StartAgain from None

    def _abreast(self, loop: Repeat, roles: Roles, frame: Frame, group: Group) -> None:
        """Run all the turns of a loop at once, and keep count of the steps that this spares."""
        if not (turns := Turns(loop, roles, frame, group)).group:
            return
        self._count_turns(longest := int(turns.counts.max()))
        regions, steps, self._level = self._regions_run, self._tally.regions, turns.frame.level
        self._block(loop.body, turns.frame, turns.group)
        self._level, in_order = frame.level, (self._regions_run - regions) * longest
        self._spared[loop] += in_order - (self._tally.regions - steps) - _STEPS_TO_WIDEN
        if self._spared[loop] < -_MAX_WASTED_STEPS:
            raise InOrder
        for name, adding, sums in turns.hand_on():
            term, block = frame.program.addition(loop, name, roles.totals[name])
            frame.variables[term].put(adding, sums)
            self._block(block, frame, adding)

    def _count_turns(self, turns: int) -> None:
        self._turns_taken += turns
        if self._turns_taken > self._max_turns:
            raise Failed

    def _require_order(self) -> None:
        """Give up running turns or calls abreast, if any are, since what comes next could tell."""
        if self._level is not None:
            raise InOrder

    def _join(self, frame: Frame, group: Group) -> None:
        """Run the calls that wait for their siblings, and assign their results."""
        if self._siblings:
            self._flush(frame, group)  # which may join them too
        if not self._siblings:
            return
        siblings, self._siblings = self._siblings, Siblings()
        with _or_in_order(*[x.statement for x in siblings]):
            self._level, calls = siblings.widened(frame.level)
            self._tally.statements += sum(x.given.cost for x in siblings)
            ended, self._level = self._call({}, calls), frame.level
            for sibling, results in siblings.results(ended):
                _assign(sibling.statement, frame, sibling.group, results)

    def _loop(self, loop: Repeat, frame: Frame, group: Group) -> Group:
        jumps, entered, turns = frame.jumps, group, 0
        outer = jumps.pop(ast.Break, []), jumps.pop(ast.Continue, [])
        ended, broken, gone = list[Group](), list[Group](), list[Group]()
        shared = self._start_iterating(loop, frame, group) if loop.items and group else None
        if parked := frame.parked.pop(loop, None):
            parked, dropped = parked.parted([x not in self.cancelled for x in parked])
            group |= parked
            frame.forget(dropped)
        while (group or frame.has_parked) and turns < self._turns:
            turns += 1
            self._count_turns(bool(group))
            if loop.items:
                group, done = _next_items(loop, frame, group, shared)
            else:
                group, done = _parted(frame, loop.variable, self._block(loop.head, frame, group))
            group = self._block(loop.body, frame, group)
            if continued := jumps.pop(ast.Continue, None):
                group = joined_groups([group, *continued], group)
            left = jumps.pop(ast.Break, [])
            ended, broken, gone = ended + [done] * bool(done), broken + left, [*gone, done, *left]
            if group and turns % _TURNS_TO_FORGET == 0 and frame.may_forget:
                frame.forget(joined_groups(gone, entered), loop.live)
                gone = []
        if group:
            frame.parked[loop] = group
        jumps[ast.Break], jumps[ast.Continue] = outer
        group = self._block(loop.orelse, frame, joined_groups(ended, entered))
        return joined_groups([group, *broken], entered)

    def _start_iterating(self, loop: Repeat, frame: Frame, group: Group) -> Any:
        """Give each example its iterator, or return one for all if they stay in step."""
        assert loop.items is not None
        items = frame.get(loop.items, group)
        if type(items) is Same and self._turns == math.inf:
            return iter(items.value)
        frame.variables[loop.iterators].put(group, list(map(iter, each_of(items, len(group)))))
        return None

    def _within(self, node: With, frame: Frame, group: Group) -> Group:
        if group:
            given = frame.get(node.manager, group)
            is_held = type(given) is Same and type(given.value) is HeldObject
            mode = type(holding(given.value).value) if is_held else None  # type: ignore[union-attr]
            if mode not in GRAD_MODES or frame.modes.setdefault(node.manager, mode) is not mode:
                raise Refused(
                    Reason(Cause.OTHER, "has a `with` that does more than switch gradients")
                )
        with torch.set_grad_enabled(frame.modes.get(node.manager) is torch.enable_grad):
            return self._block(node.body, frame, group)

    def _statement(self, statement: Statement, frame: Frame, group: Group) -> Group:
        """Run a statement as Python if that can be done, or else add it to those that wait."""
        is_whole = statement.parts is None
        if (
            self._siblings
            and is_whole
            and self._siblings.assign(statement.loads + statement.stores)
        ):
            self._join(frame, group)
        if statement.appends and statement.appends[0] in frame.appended:
            self._flush(frame, group)
            items = each_of(frame.get(statement.appends[1], group), len(group))
            frame.appended[statement.appends[0]].append((ints(group), items))
            return group
        if statement.parts is not None:
            return self._nodes(statement.parts, frame, group)
        if not group:
            return self._untraced(statement, frame, group) if statement in frame.callees else group
        if statement.attribute or statement.hides_attribute:
            return self._with_attribute(statement, frame, group)
        run = self._run
        containers = run.containers(statement, frame, group)
        changes = statement.changes or statement.written in containers
        if run.statements and (statement.waits or changes):
            self._flush(frame, group)
            return self._statement(statement, frame, group)
        is_ready, found = run.stores.isdisjoint(statement.loads), None
        if is_ready and statement.may_be_plain and statement not in frame.callees:
            if changes and (self._level or self._siblings):
                self._before_change(statement, frame, group)
            # Its array may be one that the examples share, and the next may put a change back.
            look = self._outside.look_at_arrays if changes and self._outside else None
            found = frame.try_plain(statement, group, changes, look)
        if found is None and not statement.is_opaque:
            if run.add(statement, frame, group, containers):
                self._lifter.store.is_current = False
                return group
            if not statement.is_atomic:
                return self._nodes(frame.program.parts(statement), frame, group)
            statement.is_opaque = True
        if run.statements and (not is_ready or run.must_precede(statement, containers)):
            self._flush(frame, group)
            return self._statement(statement, frame, group)
        if found is None:
            return self._untraced(statement, frame, group)
        frame.assign(statement, group, found)
        return group

    def _with_attribute(self, statement: Statement, frame: Frame, group: Group) -> Group:
        """Run a statement that reads or assigns an attribute, which examples may each have."""
        if not (statement.attribute or statement.is_atomic):
            return self._nodes(frame.program.parts(statement), frame, group)
        self._require_order()
        self._flush(frame, group)
        self._join(frame, group)
        try:
            if statement.attribute is None:
                raise Refused(Reason(Cause.OTHER, "reads an attribute inside a comprehension"))
            holder, name, value = statement.attribute
            holders = frame.get(holder, group)
            if value:
                self.attributes.put(holders, name, group, frame.get(value, group))
            else:
                _assign(statement, frame, group, self.attributes.get(holders, name, group))
        except Refused as refusal:
            raise _placed(refusal.reason, frame, statement) from None
        return group

    def _before_change(self, statement: Statement, frame: Frame, group: Group) -> None:
        """Keep turns and siblings from seeing a change out of order, even one that is put back."""
        names = [statement.written] if statement.written else statement.loads[:1]
        holders = [x for name in names for x in each_of(frame.get(name, group), len(group))]
        # `Reached` does not see an array inside an object.
        may_be_array = not {np.ndarray, HeldObject}.isdisjoint(map(type, holders))
        if self._level and (may_be_array or not self._level.given.isdisjoint(map(id, holders))):
            raise InOrder
        if may_be_array or not self._siblings.given.isdisjoint(map(id, holders)):
            self._join(frame, group)

    def _flush(self, frame: Frame, group: Group) -> None:
        """Run the statements that wait: as one trace, or else each by itself, or else in parts."""
        if not (run := self._run).statements:
            return
        self._run, self._lifter.store.is_current = self._new_run(), True
        if (reason := self._try_region(run, frame, group)) is None:
            return
        if len(run.statements) == 1:
            (statement,) = run.statements
            statement.is_opaque, statement.obstacle = statement.is_atomic, reason
            if not statement.is_atomic:
                frame.program.parts(statement)
        self._catch_up([[x] for x in run.statements], frame, [group])

    def _catch_up(self, blocks: Sequence[Block], frame: Frame, groups: Sequence[Group]) -> None:
        """Run statements that later ones have gone ahead of.

        So no example may park among them, or let go of a variable that seems dead there.
        """
        before = self._turns, frame.parked, frame.callees, frame.may_forget
        self._turns, frame.parked, frame.callees, frame.may_forget = math.inf, {}, {}, False
        for block, group in product(blocks, groups):
            self._block(block, frame, group)
        self._turns, frame.parked, frame.callees, frame.may_forget = before

    def _try_region(self, run: Run, frame: Frame, group: Group) -> Reason | None:
        """Run statements as one trace, or return why that cannot be done."""
        statements, in_place = tuple(run.statements), []
        for name in frame.program.augmented(statements):
            vector = frame.get(name, group)
            are_tensors = [type(x) is Handle for x in vector] if type(vector) is list else []
            if any(are_tensors) and not all(are_tensors):
                # `+=` changes some examples' tensors, and others' variables.
                self._catch_up([list(statements)], frame, group.parted(are_tensors))
                return None
            in_place += [name] * (type(vector) is Tensors or any(are_tensors))
        region = frame.program.region(statements, tuple(run.looked_up), tuple(in_place))
        if region.failure is None:
            vectors = [*[frame.get(x, group) for x in region.inputs], *run.looked_up.values()]
            examples: list[int] = group
            if self._level is not None:
                require_small(vectors, len(group))
                examples = (
                    owners_at(None, self._level, group).tolist() if current.journal else group
                )
            self._regions_run += 1
            try:
                outputs = self._regions.run(region, vectors, examples)
            except Untraced as error:
                region.failure = error.reason
            except Refused as refusal:
                raise _placed(refusal.reason, frame, statements[0]) from None
            else:
                for name, vector in zip(region.outputs, outputs, strict=True):
                    frame.variables[name].put(group, vector)
        return region.failure

    def _untraced(self, statement: Statement, frame: Frame, group: Group) -> Group:
        """Run an atomic statement that has no trace, by stepping into its callee or for real."""
        program, calls = frame.program, list[Any]()
        if group and (code := program.call(statement)):
            calls = each_of(frame.evaluate(code, group) or [], len(group))
        if calls and works_on_graph(calls):
            return self._on_graph(statement, frame, group, calls)
        if calls and self._may_widen(statement) and self._wait(statement, frame, group, calls):
            return group
        self._join(frame, group)
        entries = entries_of(calls, group, self._programs)
        if group and not entries:
            return self._for_real(statement, frame, group, calls)
        self._flush(frame, group)
        frames = frame.callees.pop(statement, {})
        ended = self._call(frames, [x.bound(self._lifter, self._level) for x in entries])
        if frames:
            frame.callees[statement] = frames
        for own, results in ended:
            _assign(statement, frame, own, results)
        return joined_groups([own for own, _ in ended], group)

    def _may_widen(self, statement: Statement) -> bool:
        return self._outside is not None and not statement.is_in_order

    def _wait(self, statement: Statement, frame: Frame, group: Group, calls: list[Call]) -> bool:
        """Add a statement to the siblings, if it maps a function or recurses. Tell whether so."""
        counts: Ints | None = None
        if is_map(statement, calls):
            self._flush(frame, group)
            with _or_in_order(statement):
                counts, calls = mapped(calls)
        elif not self._recurses(calls[0], group):
            return False
        entries = entries_of(calls, Group(range(len(calls))), self._programs)
        self._flush(frame, group)
        if frame.program.has_closures:  # which may read the results of those that wait
            self._join(frame, group)
        with _or_in_order(statement):
            if calls and not entries:
                raise InOrder
            self._siblings.append(
                Sibling(statement, group, counts, entries, self._lifter, frame.level)
            )
        if frame.program.has_closures:  # or variables that later statements assign
            self._join(frame, group)
        return True

    def _recurses(self, call: Call, group: Group) -> bool:
        return any(
            x.callee in self._stack for x in entries_of([call], group.at([0]), self._programs)
        )

    def _on_graph(
        self, statement: Statement, frame: Frame, group: Group, calls: Sequence[Call]
    ) -> Group:
        self._require_order()
        self._flush(frame, group)
        self._join(frame, group)
        self._tally.regions += 2
        _assign(statement, frame, group, on_graph(self._lifter.store, calls))
        return group

    def _for_real(
        self, statement: Statement, frame: Frame, group: Group, calls: list[Call]
    ) -> Group:
        self._require_order()
        program, obstacle = frame.program, statement.obstacle
        obstacle = obstacle or Reason(Cause.ARGUMENT, "uses an object that no trace takes")
        if self._outside is None or statement in frame.callees:
            raise _placed(obstacle, frame, statement)
        if not self._lifter.store.is_current and any(type(x) is Handle for x in leaves(calls)):
            self._flush(frame, group)
        assign = program.assignment(statement) if calls else None
        if not calls:  # it reads a property, say
            code = program.plain(statement)
            columns = [each_of(frame.get(x, group), len(group)) for x in code.names]
            calls = [(code.function, args, {}) for args in zip(*columns, strict=True)]
        try:
            self.attributes.before_real_code()
            with switched(is_trying=True, is_in_region=True):  # so that `mixes_rows` code refuses
                results = self._outside.run(statement, calls, self._lifter)
        except (Refused, Opaque) as error:
            is_first = statement.obstacle or type(error) is Opaque
            raise _placed(obstacle if is_first else error.reason, frame, statement) from None  # type: ignore[union-attr]
        self._tally.statements += 8 * len(group)
        frame.assign(statement, group, list(map(assign, results)) if assign else results)
        return group


@contextmanager
def _or_in_order(*nodes: Repeat | Statement) -> Iterator[None]:
    """Start again with these nodes in order after any error, which may come from running early."""
    try:
        yield
    except StartAgain:
        raise
    except (Refused, NeedsLoop, Exception):
        for node in nodes:
            node.is_in_order = True
        raise StartAgain from None


def _assign(statement: Statement, frame: Frame, group: Group, results: Vector) -> None:
    """Give the targets of a statement the results of its call."""
    if len(statement.stores) != 1 or type(statement.node.targets[0]) is not ast.Name:  # type: ignore[attr-defined]
        results = list(map(frame.program.assignment(statement), each_of(results, len(group))))
    frame.assign(statement, group, results)


def _placed(reason: Reason, frame: Frame, statement: Statement) -> Refused:
    """Give a reason the line of a statement, unless it names one already."""
    has_line = reason.line or " at " in reason.what
    return Refused(reason if has_line else reason._replace(line=frame.program.line(statement)))


def _parted(frame: Frame, test: str, group: Group) -> tuple[Group, Group]:
    """Return the examples for which a variable is true, and the others."""
    if not group:
        return group, group
    if type(vector := frame.variables[test].get(group)) is Same:
        return (group, NOBODY) if vector.value else (NOBODY, group)
    return group.parted(vector.items() if type(vector) is Tensors else vector)  # type: ignore[arg-type]


def _next_items(loop: Repeat, frame: Frame, group: Group, shared: Any) -> tuple[Group, Group]:
    """Give the examples their next items. Return those that have one, and the others."""
    if not group:
        return group, group
    if shared is not None:
        if (item := next(shared, _END)) is _END:
            return NOBODY, group
        vector = Same(item) if is_constant(item) else vector_of([item] * len(group))
        frame.variables[loop.variable].put(group, vector)
        return group, NOBODY
    items = list(map(next, frame.variables[loop.iterators].get(group), repeat(_END)))  # type: ignore[arg-type]
    group, done = group.parted(has_item := list(map(is_not, items, repeat(_END))))
    if group:
        frame.variables[loop.variable].put(
            group, vector_of([*compress(items, has_item)] if done else items)
        )
    return group, done


def _jump(jump: Jump, frame: Frame, group: Group) -> Group:
    if jump.kind is ast.Raise:
        raise Failed
    if jump.kind is ast.Return:
        frame.variables[_RETURN].put(group, frame.get(jump.result, group))
    frame.jumps[jump.kind].append(group)
    return NOBODY
