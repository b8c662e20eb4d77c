"""Give a batch in lockstep the loop's gradients, at almost no cost unless a dead call shows.

A call whose result the loss ignores is *dead*. It gets a gradient of zero where a loop would not
enter it, so it adds to a weight's gradient either zero or NaN. A gradient that is finite and not
all zero is therefore right as it is. Any other is replaced: the batch is made again from its
history, this time with a `Liveness`, which follows the dead calls at some cost for every step.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treefold._lockstep.columns import HandleColumn, Made, Store
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._run.liveness import Liveness
from treefold._run.passes import PerPass
from treefold._torch.graph import retains_graph, spare_hooks_none
from treefold._torch.internals import Function, after_backward_pass, is_batched_by_vmap
from treefold._torch.mode import TRAINING
from treefold._tuning import counts

Gradients = Sequence[Tensor | None]


def careful_store(alias: Callable[[Tensor], Tensor] = lambda x: x) -> Store:
    """Return a store whose steps follow which calls are dead."""
    liveness = Liveness()
    liveness.is_on = True
    return Store(liveness, alias)


def _copies(x: Jagged, is_apart: bool) -> list[Tensor]:
    parts = x.unbind() if is_apart else [x.rows]
    return [y.clone(memory_format=torch.contiguous_format) for y in parts]


def hand_out(columns: Sequence[HandleColumn], is_apart: bool) -> list[Tensor]:
    """Return the tensors that leave a batch: one for each column, or if `is_apart`, each row."""
    found = list[Tensor]()
    for column in columns:
        tensors, liveness, numbers = (
            _copies(column.jagged, is_apart),
            column.store.liveness,
            column.numbers,
        )
        if liveness and numbers is not None and column.jagged.requires_grad:
            tensors = liveness.returned(numbers.tolist() if is_apart else [numbers], tensors)
        found += tensors
    return found


class _Pass:
    """What one backward pass has brought to the results, and the gradients that are right."""

    given: Gradients = ()
    right: Gradients | None = None


class _Weight(NamedTuple):
    tensor: Tensor
    version: int


class History:
    """All that is needed to make a batch again. It holds no tensor that the batch computed.

    `on_replay` is called whenever that has been necessary.
    """

    def __init__(self, on_replay: Callable[[], None]) -> None:
        self._made, self._weights, self._on_replay = list[Made](), list[_Weight](), on_replay
        self._results, self._is_apart = list[int](), False
        self.passes = PerPass(_Pass)

    def store(self) -> Store:
        """Return a store that adds to this history."""
        aliases = dict[int, Tensor]()

        def alias(x: Tensor) -> Tensor:
            if id(x) not in aliases:
                self._weights.append(_Weight(x, x._version))
                with torch.enable_grad():
                    aliases[id(x)] = _Checked.apply((self, len(aliases)), x)
            return aliases[id(x)]

        return Store(None, alias, self._made)

    def hand_out(self, columns: Sequence[HandleColumn], is_apart: bool) -> list[Tensor]:
        """Return the tensors that leave the batch, as the function of this name does."""
        self._results, self._is_apart = [x.place for x in columns], is_apart
        if not any(x.jagged.requires_grad for x in columns):
            return hand_out(columns, is_apart)
        job = self, [x.jagged.shapes for x in columns], is_apart
        found = _Results.apply(job, *[x.jagged.rows for x in columns])
        learns = [y for x in columns for y in (x.learning() if is_apart else [x.learning().any()])]
        return [x if own else x.detach() for x, own in zip(found, learns, strict=True)]

    def right_gradient(self, place: int, found: Tensor) -> Tensor | None:
        """Return the loop's gradient for the weight in this place, given the batch's own."""
        state = self.passes.get()
        if state.right is None:
            if not self._made or any(x.tensor._version != x.version for x in self._weights):
                return found
            state.right = self._replay(state.given)
        return state.right[place]

    def _replay(self, given: Gradients) -> Gradients:
        self._on_replay()
        counts.replays += 1
        create_graph, columns = torch.is_grad_enabled(), list[HandleColumn]()
        with TRAINING.entered():
            # With the weights themselves, their hooks would run once more.
            aliases = {id(x.tensor): x.tensor.view_as(x.tensor) for x in self._weights}
            store = careful_store(lambda x: aliases[id(x)])
            for recipe, operands in self._made:
                columns += recipe(store, *[columns[i] for i in operands])
            results = hand_out([columns[i] for i in self._results], self._is_apart)
        pairs = [
            x for x in zip(results, given, strict=False) if x[1] is not None and x[0].requires_grad
        ]
        if not pairs:
            return [None] * len(aliases)
        outputs, weights = zip(*pairs, strict=True)
        return torch.autograd.grad(
            outputs, list(aliases.values()), weights, create_graph=create_graph, allow_unused=True
        )

    def forget(self) -> None:
        self._made, self._weights = [], []


def _is_plainly_right(gradient: Tensor) -> bool:
    """Tell whether a gradient is finite, and not all zero."""
    numbers = gradient.coalesce().values() if gradient.is_sparse else gradient
    if not numbers.numel():
        return False
    ends = torch.stack(torch.aminmax(numbers.abs() if numbers.is_complex() else numbers))
    return 0 < sum(map(abs, ends.tolist())) < math.inf


class _Checked(Function):
    """The node through which all of a batch's gradient for one weight or argument passes."""

    @staticmethod
    def forward(ctx: Any, job: tuple[History, int], x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.history, ctx.place = job
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None]:
        if gradient is not None and not is_batched_by_vmap(gradient):  # which cannot be looked at
            # A second derivative would enter the dead calls, through a finite gradient too.
            is_right = not torch.is_grad_enabled() and _is_plainly_right(gradient)
            gradient = gradient if is_right else ctx.history.right_gradient(ctx.place, gradient)
        if gradient is None:
            spare_hooks_none([ctx], set())
        return None, gradient


class _Results(Function):
    """The node through which all of a batch's results pass. It notes their gradients."""

    @staticmethod
    def forward(
        ctx: Any, job: tuple[History, list[Shapes], bool], *rows: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.history, ctx.shapes, ctx.is_apart = job
        return tuple([y for x in map(Jagged, ctx.shapes, rows) for y in _copies(x, ctx.is_apart)])

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.history.passes.get().given = given
        if not retains_graph():
            after_backward_pass(ctx.history.forget)
        if not ctx.is_apart:
            return None, *given
        rest = iter(given)
        return None, *[_packed([next(rest) for _ in range(x.count)], x) for x in ctx.shapes]


def _packed(gradients: Gradients, shapes: Shapes) -> Tensor | None:
    if (like := next((x for x in gradients if x is not None), None)) is None:
        return None
    pairs = zip(gradients, shapes.matrix().tolist(), strict=True)
    return Jagged.of([like.new_zeros(shape) if x is None else x for x, shape in pairs], shapes).rows
