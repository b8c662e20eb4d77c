"""Compute the numbers that traced code reads, for many calls at once.

To the code, a number that it reads is a symbol like any size: a test of it leaves a guard, and it
may be the size of a tensor. So a call's sizes are known only after the trace's prelude has run. The
guards are tested before each read, and a call that fails one takes no further part.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treefold._ir.pattern import is_erasable
from treefold._ragged.arrays import Ints
from treefold._ragged.jagged import Jagged
from treefold._trace.nodes import Node, Values, per_call, places_in
from treefold._trace.trace import Alias, Kernels, Prelude, Sizes, Trace


class Admitted(NamedTuple):
    """The calls for which a trace holds, with all that its prelude has found."""

    calls: Ints
    sizes: list[tuple[float, ...]]
    """Each one's sizes, with those of the decisions and the numbers that were read."""
    decisions: list[Jagged]
    values: Values
    """What the prelude's `rest` goes on from."""


def run_prelude(
    trace: Trace,
    device: torch.device,
    arguments: Sequence[Jagged | None],
    shared: Sequence[Tensor],
    sizes: Sequence[Sizes],
    alias: Alias | None = None,
    kernels: Kernels | None = None,
) -> Admitted | None:
    """Find out which of these calls a trace holds for. Return None if it holds for none.

    When a call fails a guard the others start again, so that no gradient passes through its rows.
    """
    assert trace.prelude is not None
    calls = np.arange(len(sizes))
    while len(calls):
        own = arguments if len(calls) == len(sizes) else [x and x.take(calls) for x in arguments]
        values = trace.prelude.rest.start(len(calls), own, shared, alias)
        found = _read(
            trace, trace.prelude, device, values, [tuple(sizes[i]) for i in calls.tolist()], kernels
        )
        if isinstance(found, Admitted):
            return found._replace(calls=calls)
        calls = calls[found]
    return None


def _read(
    trace: Trace,
    prelude: Prelude,
    device: torch.device,
    values: Values,
    sizes: list[tuple[float, ...]],
    kernels: Kernels | None,
) -> Admitted | list[bool]:
    """Run a prelude to its end, or to a guard that fails. Then tell which calls pass that."""
    count = len(sizes)
    for read, kind in zip(prelude.reads, prelude.kinds, strict=True):
        if not all(passes := [read.check(x) is not None for x in sizes]):
            return passes
        (found,) = read.resume(values, count, device, np.array(sizes).reshape(count, -1), kernels)
        numbers = list(map(kind, found.rows.flatten().tolist()))
        if not all(passes := [is_erasable(x, floats=True) for x in numbers]):
            return passes
        sizes = [(*own, x) for own, x in zip(sizes, numbers, strict=True)]
    decisions, place = [per_call(values[x], count) for x in prelude.decisions], prelude.first_number
    if decisions:
        shapes = np.concatenate([x.shapes.matrix() for x in decisions], 1).tolist()
        sizes = [(*x[:place], *y, *x[place:]) for x, y in zip(sizes, shapes, strict=True)]
    if not all(passes := [trace.check(x) is not None for x in sizes]):
        return passes
    return Admitted(np.arange(count), sizes, decisions, values)


def leading_to(
    outputs: Sequence[int], nodes: Sequence[Node], given: Sequence[int] = (), raising: bool = False
) -> list[Node]:
    """Return the nodes that lead to the outputs from the `given` values and the arguments.

    With `raising`, those whose error the code would see are among them.
    """
    live, kept = set(outputs).difference(given), []
    for node in reversed(nodes):
        if not live.isdisjoint(node.results) or (raising and node.may_raise):
            live.update(set(places_in(node.args)).difference(given))
            kept.append(node)
    return kept[::-1]


def with_frees(nodes: Sequence[Node], outputs: Sequence[int]) -> list[Node]:
    """Return copies of the nodes, each of which knows the values that it is the last to read."""
    live, copies = set(outputs), []
    for node in reversed(nodes):
        copies.append(replace(node, frees=list({*places_in(node.args), *node.results} - live)))
        live.update(copies[-1].frees)
    return copies[::-1]
