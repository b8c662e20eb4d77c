"""Run a `for` whose body is all tensor code as a *scan*: compiled, with no Python between turns.

Each turn of each example is a member of one wider group. What the turns take from their items is
worked out for all of them first. The rest of the body is one region, which hands on some *states*.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from treefold._lockstep.abreast import InOrder, Reached, items_of, require_small
from treefold._lockstep.columns import end_to_end
from treefold._lockstep.frames import Frame
from treefold._lockstep.handles import Tensors
from treefold._lockstep.program import RegionCode
from treefold._lockstep.regions import Regions
from treefold._lockstep.runs import Run
from treefold._lockstep.syntax import Repeat, Statement
from treefold._lockstep.variables import Group, Vector, each_of, part_of, vector_of
from treefold._ragged.arrays import Ints, bounds, ints

_MIN_TURNS = 4


class Body(NamedTuple):
    """The statements of a loop's body, and after those its `append`s: a list and an item each."""

    statements: list[Statement]
    appends: list[tuple[str, str]]
    states: list[str]


def body_of(loop: Repeat) -> Body | None:
    """Return a `for`'s body, unless its code shows that it is more than a run of statements."""
    statements = [x for x in loop.body if type(x) is Statement]
    if not loop.items or len(statements) < len(loop.body):
        return None
    appends = list[tuple[str, str]]()
    while statements and statements[-1].appends:
        appends.insert(0, statements.pop().appends)  # type: ignore[arg-type]
    stores = {y for x in statements for y in x.stores}
    loads = {y for x in statements for y in x.loads}
    lists = [name for name, _ in appends]
    is_apart = len(set(lists) - loads - stores) == len(lists) and stores >= {x for _, x in appends}
    if not is_apart or any(x.waits or x.changes or x.written or x.parts for x in statements):
        return None
    states = sorted(stores & loop.live_at_start & loads)
    return Body(statements, appends, states) if states else None


def scan(loop: Repeat, body: Body, frame: Frame, group: Group, regions: Regions) -> bool:
    """Run all the turns, or return False if that is not possible yet. It may raise `InOrder`."""
    assert loop.items is not None
    reads = {y for x in body.statements for y in x.loads} & loop.live_at_start
    given = {name: frame.get(name, group) for name in (loop.items, *sorted(reads))}
    lists = [each_of(frame.get(name, group), len(group)) for name, _ in body.appends]
    ids = {id(x) for x in chain(*lists) if type(x) is list}
    if len(ids) < len(lists) * len(group) or ids & Reached([*given.values()]).ids:
        raise InOrder  # a turn could see what the earlier ones have appended
    counts, items = _turns(loop.items, frame, group)
    if counts.max() < _MIN_TURNS:
        return False
    owners, wide = np.arange(len(group)).repeat(counts), frame.afresh()
    turns = Group(range(len(owners)))
    wide.variables[loop.variable].put(turns, items)
    for name in reads:
        wide.variables[name].put(turns, part_of(given[name], owners))
    region, vectors = _region(loop, body, wide, turns)
    require_small(vectors, len(turns))
    states = [region.inputs.index(x) if x in body.states else None for x in region.outputs]
    if (found := regions.scan(region, vectors, states, counts, ints(group)[owners])) is None:
        return False
    results, ends = dict(zip(region.outputs, found, strict=True)), bounds(counts)
    for own, (_, name) in zip(lists, body.appends, strict=True):
        handles = results[name].handles()
        for x, start, stop in zip(own, ends.tolist(), ends[1:].tolist(), strict=False):
            x += handles[start:stop]
    running = group.at(np.flatnonzero(counts).tolist())
    for name, vector in results.items():
        frame.variables[name].put(running, vector.taken(ends[1:][counts > 0] - 1))
    return True


def _turns(name: str, frame: Frame, group: Group) -> tuple[Ints, Vector]:
    """Return how many turns each example takes, and all their items. An iterator becomes a list."""
    iterables = frame.get(name, group)
    if type(iterables) is Tensors and (column := iterables.gathered()).has_even_rows:
        return column.lengths, Tensors(column.store.apply(end_to_end, column))
    items = items_of(iterables, len(group))
    frame.variables[name].put(group, list(items))
    flat = list(chain.from_iterable(items))
    return ints(list(map(len, items))), vector_of(flat) if flat else flat


def _region(
    loop: Repeat, body: Body, frame: Frame, turns: Group
) -> tuple[RegionCode, list[Vector]]:
    """Run what needs no state as Python for each turn. Return the rest, with its arguments."""
    run, changing = Run(), set(body.states)
    for statement in body.statements:
        found = None
        if statement.may_be_plain and changing.isdisjoint(statement.loads):
            found = frame.try_plain(statement, turns, False)
        if found is not None:
            later = {*changing, *run.loads, *loop.live, *[x for _, x in body.appends]}
            _require(later.isdisjoint(statement.stores))
            frame.assign(statement, turns, found)
            continue
        containers = run.containers(statement, frame, turns)
        _require(not statement.is_opaque and run.add(statement, frame, turns, containers))
        changing.update(statement.stores)
        lookups = [
            x for x in frame.program.lookups(statement) if (statement, x.text) in run.looked_up
        ]
        _require(all(set(body.states).isdisjoint(x.code.names) for x in lookups))
    region = frame.program.region(tuple(run.statements), tuple(run.looked_up), ())
    _require(set(body.states) <= set(region.inputs) & set(region.outputs) and not region.failure)
    vectors: Sequence[Vector] = [frame.get(x, turns) for x in region.inputs]
    return region, [*vectors, *run.looked_up.values()]


def _require(condition: bool) -> None:
    if not condition:
        raise InOrder
