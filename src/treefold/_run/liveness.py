"""Follow which values get a gradient in each backward pass, so that the others act as in a loop.

Autograd knows only whole steps. It gives a dead call a gradient of zero where a loop would not
enter it, which turns a weight's None into zeros, and an infinite derivative into NaN. So unless all
steps are uniform, each is put between two nodes. Results that leave the batch mark their values as
live. A step marks the operands of its live calls, passes on None if it has no such call, and is
screened if it has both live and dead calls.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node

from treefold._ir.signature import Batch, Signature
from treefold._plan.flow import is_differentiable, states
from treefold._plan.plan import Plan
from treefold._plan.step_values import StepValues, any_of, patterns
from treefold._ragged.arrays import Bools, Ints
from treefold._ragged.sizes import on_device
from treefold._run.passes import PerPass
from treefold._run.rerun import Aliases, Rerun, Rows, calls_of_rows, draws_of, like, tensor_of
from treefold._run.screening import Screen, StepGraph, Totals
from treefold._run.weights import added
from treefold._torch.graph import Edge, edge_of, next_node_number, retains_graph, spare_hooks_none
from treefold._torch.internals import Function, after_backward_pass, is_batched_by_vmap
from treefold._torch.modules import caches_parametrizations

_LEARNS, _IS_STATE, _IS_READ, _STAYS_LIVE = range(4)
_EMPTY = torch.empty(0, device="cpu")


class Pass:
    """What one backward pass has found out so far."""

    def __init__(self, flags: list[Bools]) -> None:
        learns, is_state, is_read, stays_live = flags[0]
        self.live: Bools = stays_live.copy()
        """For each value, whether it has been found to get a gradient."""
        self.is_harmless: Bools = ~learns | (is_state & ~is_read)
        """The values that may be dead in a step that counts as wholly live."""
        self.partial: dict[object, _Partial | None] = {}
        self._shielded: set[Node] = set()
        if torch.is_grad_enabled():  # a second derivative enters these steps past their nodes
            after_backward_pass(partial(_stay_live, flags, self.live))

    def expect_none(self, nodes: Sequence[Node]) -> None:
        """Keep the tensor hooks behind these nodes from being called with None."""
        spare_hooks_none(nodes, self._shielded)


def _stay_live(flags: list[Bools], live: Bools) -> None:
    flags[0][_STAYS_LIVE, : len(live)] |= live


class Liveness:
    """Follows which of a batch's values get a gradient. It does nothing until it `is_on`."""

    def __init__(self) -> None:
        self.is_on, self._count = False, 0
        self._flags = [np.zeros((4, 0), np.bool_)]  # a row for each flag, which passes see grow
        self.passes = PerPass(partial(Pass, self._flags))

    @property
    def learns(self) -> Bools:
        """For each value, whether it would need a gradient in a loop."""
        flags: Bools = self._flags[0][_LEARNS]
        return flags

    @property
    def is_state(self) -> Bools:
        """For each value, whether it is one of a call's further `states`."""
        flags: Bools = self._flags[0][_IS_STATE]
        return flags

    def _reserve(self, values: int) -> None:
        if (size := self._flags[0].shape[1]) < values:
            room = np.zeros((4, max(values - size, size)), np.bool_)
            self._flags[0] = np.concatenate([self._flags[0], room], 1)

    def begin(self, plan: Plan) -> None:
        """Note which values a plan reads. Call this with each plan before its steps."""
        read = np.concatenate([plan.operands.numbers, *(x.values for x in plan.wanted)])
        self._reserve(max(read.max(initial=0), plan.results.numbers.max(initial=0)) + 1)
        self._flags[0][_IS_READ, read] = True

    def new_values(self, count: int) -> Ints:
        """Number some values, in a batch that has no tape to do that."""
        self._count += count
        self._reserve(self._count)
        return np.arange(self._count - count, self._count)

    def note_learning(self, values: Ints) -> None:
        """Note that these values need a gradient, though no followed step has made them."""
        self._reserve(values.max(initial=0) + 1)
        self.learns[values] = True

    def given(self, values: Ints, x: Tensor) -> Tensor:
        """Wrap a constant that needs a gradient, so it gets None unless a value of it is live."""
        self.note_learning(values)
        found: Tensor = _Given.apply((self, values), x)
        return found

    def joined(self, values: Ints, members: Ints, counts: Ints, x: Tensor) -> Tensor:
        """Wrap the numbers of some values, each of which is just the next so many `members`."""
        self._flags[0][_IS_READ, members] = True
        self.learns[values.repeat(counts)[self.learns[members]]] = x.requires_grad
        return (
            _Joined.apply((self.passes, values.repeat(counts), members), x)
            if x.requires_grad
            else x
        )

    def run_unplanned(
        self,
        run: Callable[[Batch], Sequence[Rows]],
        signature: Signature,
        device: torch.device,
        batch: Batch,
        operands: list[Ints],
        results: list[Ints],
    ) -> Sequence[Rows]:
        """Run a step that reads and makes these values. Any further slots hold plain data."""
        for own in (*operands, *results):  # with no plan to tell, any result may be read
            self._flags[0][_IS_READ, own] = True
        return self.run(
            run, StepValues.alone(signature, operands, results), signature, device, batch
        )

    def returned(self, values: Sequence[Ints | int], tensors: Sequence[Tensor]) -> list[Tensor]:
        """Wrap tensors that leave the batch, so that a gradient marks their values as live."""
        learns = self.learns
        for own in values:
            self._flags[0][_IS_READ, own] = True
        found = _Returned.apply((self.passes, values), *tensors)
        return [x if learns[y].any() else x.detach() for x, y in zip(found, values, strict=True)]

    def run(
        self,
        run: Callable[[Batch], Sequence[Rows]],
        values: StepValues,
        signature: Signature,
        device: torch.device,
        batch: Batch,
        aliases: Aliases | None = None,
    ) -> Sequence[Rows]:
        """Run a step between an `_Entered` node and a `_Left` node for each result.

        If `run` replaces weights by `aliases`, a rerun must be told of them.
        """
        step = _Followed(self.passes, values)
        places = [place for place, x in enumerate(batch.tensors) if x.requires_grad]
        entrance = None
        if places:
            tensors = list(batch.tensors)
            layouts = [(place, _form(tensors[place])) for place in places]
            entered = _Entered.apply((step, layouts), *[tensor_of(tensors[x]) for x in places])
            for place, x in zip(places, entered, strict=True):
                tensors[place] = like(tensors[place], x)
            batch, entrance = batch._replace(tensors=tensors), entered[0].grad_fn
        # Without weights, and with one result, it is enough to mask the arguments' gradients.
        is_bare = (
            signature.kind.is_torch_call
            and not any(signature.kind.weight_sizes)
            and len(values.results) == 1
        )
        draws = None if is_bare or caches_parametrizations() else draws_of(device)
        # As they are now: the step may give a `Jagged` its other form, which is then inside.
        arguments = [like(x, tensor_of(x)) for x in batch.tensors] if draws else []
        first, results = next_node_number(), list(run(batch))
        roots = {place: edge_of(tensor_of(x)) for place, x in enumerate(results) if x.requires_grad}
        inside = _Inside(StepGraph(roots, range(first, next_node_number())), entrance, places)
        self._find_learning(values, inside)
        if is_bare or not roots:
            return results
        if len(results) > 1:
            for own in compress(values.results, signature.states or _states(signature, inside)):
                self.is_state[own] = True
        saved = [*arguments, *results] if draws else []
        if draws:
            forms = Batch(batch.rows, list(map(_form, saved)), *batch[2:])
            inside.rerun = Rerun(signature.for_backward(), forms, (), draws, device, aliases)
        saved = list(map(tensor_of, saved))
        for place in roots:
            x = _Left.apply((step, inside, place, saved), tensor_of(results[place]))
            results[place] = like(results[place], x)
        return results

    def _find_learning(self, values: StepValues, inside: "_Inside") -> None:
        learns, operands = self.learns, values.operands
        is_mixed = not all(_all(learns, operands[place]) for place in inside.places)
        for result in inside.graph.roots:
            slots, has_weights = inside.sources(result) if is_mixed else ([], True)
            learns[values.results[result]] = has_weights or values.made_from(result, slots, learns)


def _states(signature: Signature, inside: "_Inside") -> list[bool]:
    """Find a step's further states. If all its arguments took part, that holds for every step."""
    graph, results = inside.graph, range(len(signature.results))
    found = states([set(graph.targets(x) if x in graph.roots else ()) for x in results])
    if len(inside.places) == sum(is_differentiable(x.type) for x in signature.arguments):
        signature.states[:] = found
    return found


def run_apart(signature: Signature, device: torch.device, batch: Batch) -> list[Sequence[Tensor]]:
    """Run a step on data, and return for each result the calls' own tensors.

    A call whose tensors get no gradient then adds nothing to those of the weights, as in a loop.
    """
    liveness = Liveness()
    values = [liveness.new_values(batch.rows) for _ in signature.results]
    liveness.is_on = True
    results = liveness.run_unplanned(signature.run, signature, device, batch, [], values)
    return [
        liveness.returned(own.tolist(), x.unbind()) if x.requires_grad else x.unbind()
        for own, x in zip(values, results, strict=True)
    ]


def _form(x: Rows) -> Rows:
    """Return a column's shapes and form, without its numbers."""
    return like(x, _EMPTY)


def _all(flags: Bools, values: Ints) -> bool:
    """Tell whether all the values are flagged. For a few, this is 3 times as fast as `all`."""
    return b"\0" not in flags[values].tobytes()


def _any(flags: Bools, values: Ints) -> bool:
    return b"\1" in flags[values].tobytes()


class _Followed:
    """The state that a step's nodes share. It holds no node, which would make a cycle."""

    def __init__(self, passes: PerPass[Pass], values: StepValues) -> None:
        self.passes, self.values = passes, values
        self.may_rerun = True

    def is_wholly_live(self, state: Pass) -> bool:
        return all(
            _all(state.live, x) or (state.live[x] | state.is_harmless[x]).all()
            for x in self.values.results
        )


class _Inside:
    """The graph between a step's nodes. `places` are the slots that pass through `entrance`."""

    def __init__(self, graph: StepGraph, entrance: Node | None, places: list[int]) -> None:
        self.graph, self.entrance, self.places = graph, entrance, places
        self.rerun: Rerun | None = None
        """The step's rerun. Its batch has only the forms of the arguments and the results."""

    def sources(self, result: int) -> tuple[list[int], bool]:
        """Return the slots that a result depends on, and whether it also depends on weights."""
        targets = self.graph.targets(result)
        slots = [self.places[place] for node, place in targets if node is self.entrance]
        return slots, len(slots) < len(targets)


class _Partial:
    """A step that is not wholly live, in one pass."""

    def __init__(self, step: _Followed, inside: _Inside, state: Pass, ctx: Any) -> None:
        self._step, self._live, self._rerun = step, state.live, None
        self.given: dict[int, Tensor] = {}
        """The gradient of each result."""
        graph, calls = inside.graph, step.values.live_calls(state.live)
        is_single = len(graph.roots) == 1
        self._slots = {x: inside.places if is_single else inside.sources(x)[0] for x in graph.roots}
        if (rerun := inside.rerun) and calls.any() and step.may_rerun:
            with suppress(RuntimeError):  # they have been changed, as a view of a weight may be
                rows = list(map(like, rerun.batch.tensors, ctx.saved_tensors))
                count = len(step.values.operands)
                batch = rerun.batch._replace(tensors=rows[:count])
                self._rerun = rerun._replace(batch=batch, results=rows[count:])
        if inside.rerun:
            is_dead = not all(calls[result].any() for result in graph.roots)
            screen = Screen(graph, self._gradients, is_dead)
            if is_dead:
                state.expect_none([x for x, _ in screen.targets if x is not inside.entrance])

    def fed_by(self, slot: int) -> list[int]:
        """Return the results that send a gradient to this slot."""
        return [result for result, slots in self._slots.items() if slot in slots]

    def _gradients(self, targets: set[Edge]) -> Totals | None:
        totals: Totals = {}
        if self._rerun and self.given:
            with suppress(Exception):  # whatever the operation raises now
                for results, calls in patterns(self._step.values.live_calls(self._live)):
                    if given := {x: self.given[x] for x in results if x in self.given}:
                        for edge, x in self._rerun.gradients(calls, given, targets).items():
                            totals[edge] = added(totals.get(edge), x)
                return totals
        # A second derivative may now enter the step itself, which a rerun would leave out.
        self._step.may_rerun &= not torch.is_grad_enabled()
        return None


class _Left(Function):
    """The node after one result of a step. It passes on None if no value of that is live."""

    @staticmethod
    def forward(ctx: Any, job: tuple[_Followed, _Inside, int, list[Tensor]], x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.step, ctx.inside, ctx.place, saved = job
        ctx.save_for_backward(*saved)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None]:
        step, inside = ctx.step, ctx.inside
        state = step.passes.get()
        if gradient is not None and is_batched_by_vmap(gradient):  # which cannot be looked at
            return None, gradient
        if step not in state.partial:
            is_whole = step.is_wholly_live(state)
            state.partial[step] = None if is_whole else _Partial(step, inside, state, ctx)
            if not retains_graph():
                inside.rerun = None  # which may hold the function of an operation
        if gradient is None or not _any(state.live, step.values.results[ctx.place]):
            return None, None
        if own := state.partial[step]:
            own.given[ctx.place] = gradient
        return None, gradient


class _Entered(Function):
    """The node before a step. It masks dead calls' gradients, and marks live calls' operands."""

    @staticmethod
    def forward(
        ctx: Any, job: tuple[_Followed, list[tuple[int, Rows]]], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.step, ctx.layouts = job
        return tuple([x.detach() for x in tensors])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        step, found = ctx.step, list(gradients)
        values, state = step.values, step.passes.get()
        # Not every step has a `_Left`, and a second derivative comes here past it.
        has_left, own = step in state.partial, state.partial.pop(step, None)
        is_whole = own is None if has_left else step.is_wholly_live(state)
        for place, (slot, rows) in enumerate(ctx.layouts):
            if (gradient := found[place]) is None:
                continue
            if is_whole or is_batched_by_vmap(gradient):
                state.live[values.operands[slot]] = True
                continue
            calls = values.live_calls(state.live)
            live = any_of(calls, own.fed_by(slot) if own else list(range(len(calls))))
            found[place] = _masked(gradient, calls_of_rows(rows, values.readers(slot)), live)
            values.mark(state.live, slot, live)
        return None, *found


def _masked(gradient: Tensor, owners: Ints, live: Bools) -> Tensor | None:
    """Zero the dead calls' rows in an argument's gradient. `owners` has each row's call.

    A call that sends a finite number is made `live`, as where an operation mixes its rows.
    """
    if live.all():
        return gradient
    dead = (~live[owners]).nonzero()[0]
    rows = gradient.detach().index_select(0, on_device(dead, gradient.device))
    if is_spoiled := bool(rows.count_nonzero()):
        sends = rows.nan_to_num(0, 0, 0).reshape(len(rows), -1).any(1)
        live[owners[dead[sends.numpy(force=True)]]] = True
    if not live.any():
        return None
    if not (is_spoiled or torch.is_grad_enabled()):  # a second derivative must skip zeros too
        return gradient
    return gradient.index_fill(0, on_device((~live[owners]).nonzero()[0], gradient.device), 0)


class _Given(Function):
    @staticmethod
    def forward(ctx: Any, job: tuple[Liveness, Ints], x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.liveness, ctx.values = job
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None]:
        if ctx.liveness.is_on and not (state := ctx.liveness.passes.get()).live[ctx.values].any():
            state.expect_none([ctx])
            return None, None
        return None, gradient


class _Joined(Function):
    @staticmethod
    def forward(ctx: Any, job: tuple[PerPass[Pass], Ints, Ints], x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.passes, ctx.wholes, ctx.members = job
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None]:
        live = ctx.passes.get().live
        live[ctx.members[live[ctx.wholes]]] = True
        return None, gradient


class _Returned(Function):
    @staticmethod
    def forward(
        ctx: Any, job: tuple[PerPass[Pass], Sequence[Ints | int]], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.passes, ctx.values = job
        return tuple([x.detach() for x in tensors])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        live = ctx.passes.get().live
        for values, gradient in zip(ctx.values, gradients, strict=True):
            if gradient is not None:
                live[values] = True
        return None, *gradients
