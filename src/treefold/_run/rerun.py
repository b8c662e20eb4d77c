"""Run a step again, in backward, to get the gradients of some of its calls without the others.

Nothing is trusted unless the calls give the results that they gave before. So an operation that
mixes rows, or whose model has changed since, simply has no rerun.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

from treefold._device.generators import global_state, private_generators, set_global_state
from treefold._device.transfers import HOST, numbers_of
from treefold._ir.rows import Slot
from treefold._ir.signature import Batch, Signature
from treefold._ragged.arrays import Bools, Ints, owners
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import on_device
from treefold._state.dry_run import dry_run
from treefold._torch.calls import map_tensors
from treefold._torch.compare import close
from treefold._torch.graph import (
    Edge,
    edge_of,
    exits_from,
    has_tensor_hooks,
    next_node_number,
    number_of,
)
from treefold._torch.mode import TRAINING

Rows = Tensor | Jagged
Draws = dict[torch.device, Tensor]
"""The state of each device's generator."""


class NoRerun(Exception):
    """Raised when a step that is run again does not repeat what it did."""


def draws_of(device: torch.device) -> Draws:
    return {x: global_state(x) for x in {HOST, device} if x.type != "meta"}


def set_draws(draws: Draws) -> None:
    for device, state in draws.items():
        set_global_state(state, device)


def tensor_of(x: Rows) -> Tensor:
    return x.tensor if isinstance(x, Jagged) else x


def like(x: Rows, tensor: Tensor) -> Rows:
    """Wrap an alias or a gradient of `tensor_of(x)` in the shapes and form of `x`."""
    if not isinstance(x, Jagged):
        return tensor
    return Jagged(x.shapes, tensor) if x.is_packed else Jagged(x.shapes, None, tensor, x.clean)


class Rerun(NamedTuple):
    """All that is needed to run a step again. `draws` is the random state that it began with."""

    signature: Signature
    batch: Batch
    results: Sequence[Rows]
    draws: Draws
    device: torch.device
    aliases: "Aliases | None" = None
    """Those that the step itself ran with, if any."""

    def gradients(
        self, calls: Bools, given: dict[int, Tensor], targets: Collection[Edge]
    ) -> dict[Edge, Tensor]:
        """Return the gradients that these calls send to `targets`, its arguments and weights.

        `given` has the whole step's gradient for each result that is to be differentiated.
        """
        create_graph, aliases = torch.is_grad_enabled(), Aliases(targets)
        chosen, first = calls.nonzero()[0].tolist(), next_node_number()
        slots = [self.signature.results[place] for place in given]

        def taken(columns: Sequence[Rows]) -> list[Tensor]:
            return _flat(self.batch._replace(tensors=columns).take(slots, chosen).tensors)

        with TRAINING.entered():
            expected = taken([self.results[place] for place in given])
            cotangents = taken([like(self.results[place], x) for place, x in given.items()])
            tensors = [like(x, aliases.of(tensor_of(x))) for x in self.batch.tensors]
            batch, arguments = (
                self.batch._replace(tensors=tensors, kernels=None),
                self.signature.arguments,
            )
            found = _flat(self._run(batch.take(arguments, chosen), aliases, given))
            if not all(map(close, found, expected)):
                # Random draws repeat only for the same shapes, so the other calls get filler.
                found = taken(self._run(_filled(batch, arguments, calls), aliases, given))
                if not all(map(close, found, expected)):
                    raise NoRerun
        pairs = [(x, y) for x, y in zip(found, cotangents, strict=True) if x.requires_grad]
        outputs, weights = [x for x, _ in pairs], [y for _, y in pairs]
        inputs = aliases.behind(outputs, range(first, next_node_number()))
        sent = torch.autograd.grad(
            outputs, list(inputs.values()), weights, create_graph=create_graph, allow_unused=True
        )
        return {edge: x for edge, x in zip(inputs, sent, strict=True) if x is not None}

    def _run(self, batch: Batch, aliases: "Aliases", places: Collection[int]) -> list[Rows]:
        with dry_run(self.device):
            generators = private_generators()
            assert generators is not None
            for device, state in self.draws.items():
                generators.set_state(state, device)
            with self.signature.mode.entered(), aliases, self.aliases or nullcontext():
                results = self.signature.run(batch)
        return [results[place] for place in places]


def _flat(columns: Sequence[Rows]) -> list[Tensor]:
    return [x.flat() if isinstance(x, Jagged) else x.flatten() for x in columns]


def calls_of_rows(x: Rows, calls: Ints) -> Ints:
    """Return the call of each row of `tensor_of(x)`, given the call of each value."""
    if isinstance(x, Jagged) and x.is_packed and x.shapes.varying:
        return calls.repeat(x.shapes.packing.counts)
    return calls


def _filled(batch: Batch, slots: Sequence[Slot], calls: Bools) -> Batch:
    """Return the batch with every other call's numbers replaced by numbers from `calls`."""
    tensors = []
    for (_, index), x in zip(slots, batch.tensors, strict=True):
        sizes = np.ones(batch.rows, int) if index < 0 else np.diff(numbers_of(batch.offsets[index]))
        is_kept, tensor = calls[calls_of_rows(x, owners(sizes))], tensor_of(x)
        # Where sizes differ, another call's indices could be out of range.
        if is_kept.any() and (tensor.is_floating_point() or batch.sizes is None):
            rows = np.arange(len(is_kept))
            rows = np.where(is_kept, rows, np.resize(rows[is_kept], len(rows)))
            tensor = tensor.index_select(0, on_device(rows, tensor.device))
        tensors.append(x.with_tensor(tensor) if isinstance(x, Jagged) else tensor)
    return batch._replace(tensors=tensors)


class Aliases(TorchFunctionMode):
    """Gives torch calls an alias in place of each tensor whose gradient is wanted.

    Differentiating against the tensors themselves would call their hooks, and enter every earlier
    step that uses the same weights.
    """

    def __init__(self, targets: Collection[Edge]) -> None:
        self._targets, self._aliases = targets, dict[Edge, Tensor]()

    def of(self, x: Tensor) -> Tensor:
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        if (edge := edge_of(x)) not in self._targets:
            return x
        if edge not in self._aliases:
            self._aliases[edge] = x.view_as(x)
        return self._aliases[edge]

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        args, kwargs = map_tensors(self.of, (args, kwargs or {}))
        return func(*args, **kwargs)

    def behind(self, outputs: Sequence[Tensor], made: range) -> dict[Edge, GradientEdge]:
        """Map each target to the edge to differentiate against. `made` numbers the new nodes."""
        aliases = {edge_of(x): edge for edge, x in self._aliases.items()}
        ends = {node for node, _ in (*aliases, *self._targets)}
        found, seen = dict[Edge, GradientEdge](), set[Edge]()
        for x in outputs:
            for *_, edge in exits_from(
                edge_of(x), lambda x: x not in ends and number_of(x) in made, seen
            ):
                if edge in aliases:
                    found.setdefault(aliases[edge], GradientEdge(*edge))
                elif edge in self._targets and not has_tensor_hooks(edge[0]):
                    found[edge] = GradientEdge(*edge)  # as `Function.apply` takes it, past the mode
                else:
                    raise NoRerun
        return found
