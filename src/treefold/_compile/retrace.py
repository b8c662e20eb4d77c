"""Differentiate compiled steps by running them again in torch, where their backward will not do.

That is under `create_graph` and `vmap`, which cannot see into compiled code. The steps run on
buffers of their own, and their gradients are added to those of the batch.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treefold._device.transfers import HOST
from treefold._ir.rows import RowType
from treefold._ir.signature import Batch, Signature
from treefold._plan.plan import Column, Plan
from treefold._plan.step_values import StepValues
from treefold._run.buffers import Buffers, GradientBuffers, read_again
from treefold._run.liveness import Liveness
from treefold._run.passes import PerPass
from treefold._run.rerun import Aliases
from treefold._torch.graph import edge_of, next_node_number
from treefold._torch.mode import TRAINING


class Retrace(NamedTuple):
    """The steps of a walk that have gradients. `sources` are the earlier columns that have some."""

    plan: Plan
    steps: Sequence[int]
    signatures: Mapping[int, Signature]
    sources: Sequence[int]
    passes: PerPass[GradientBuffers]
    liveness: Liveness | None

    def gradients(
        self, stored: Mapping[RowType, Tensor], weights: Sequence[Tensor], tokens: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """Add to the gradients of the sources, and return those of the weights."""
        outer, create_graph, columns = self.passes.get(), torch.is_grad_enabled(), self._columns()
        with TRAINING.entered():
            given = read_again(stored, self.passes, columns, tokens)
            edges = [edge_of(x) if x.requires_grad else None for x in (*given, *weights)]
            aliases, first = Aliases({x for x in edges if x}), next_node_number()
            for weight in weights:  # or they would be inside the first step, past any screen
                aliases.of(weight)
            made = self._run(stored, columns, given, aliases)
            ends = [(x, y) for x, y in made if x.number in outer.reached and y.requires_grad]
        outputs, seeds = [x for _, x in ends], [outer[x.type][x.rows].clone() for x, _ in ends]
        inputs = aliases.behind(outputs, range(first, next_node_number()))
        if not inputs:
            return [None] * len(weights)
        sent = torch.autograd.grad(
            outputs, list(inputs.values()), seeds, True, create_graph, allow_unused=True
        )
        by_edge = dict(zip(inputs, sent, strict=True))
        found = [by_edge.pop(x, None) if x else None for x in edges]
        for column, x in zip(columns, found, strict=False):
            if x is not None:
                outer.like(column.type, x)[column.rows] += x
                outer.reached.add(column.number)
        return found[len(columns) :]

    def _columns(self) -> list[Column]:
        """Return each source, cut down to the stretch of its rows that the steps read."""
        table, found = self.plan.table, dict[int, Column]()
        assert table is not None
        for place in self.steps:
            types = [x.type for x in self.plan.step_types[table.step_types[place]].arguments]
            for read, type in enumerate(types, table.reads.item(place)):
                part = slice(*table.read_edges[read : read + 2])
                for source in np.intersect1d(table.sources[part], self.sources).tolist():
                    rows = self.plan.indices[part][table.sources[part] == source].tolist()
                    if (known := found.get(source)) and known.rows:
                        rows += known.rows.start, known.rows.stop - 1
                    found[source] = Column(source, type, slice(min(rows), max(rows) + 1))
        return list(found.values())

    def _run(
        self,
        stored: Mapping[RowType, Tensor],
        columns: Sequence[Column],
        given: Sequence[Tensor],
        aliases: Aliases,
    ) -> list[tuple[Column, Tensor]]:
        """Run the steps on a copy of the buffers, and return their columns."""
        plan, liveness, buffers, made = (
            self.plan,
            self.liveness,
            Buffers(HOST),
            list[tuple[Column, Tensor]](),
        )
        buffers.begin(plan._replace(stores=[]), indices := torch.from_numpy(plan.indices))
        for type, rows in stored.items():
            count = min(len(rows), len(own := buffers.of(type)))
            own[:count] = rows[:count]
        buffers.add(columns, given)
        for place in self.steps:
            buffers.end_segment()
            step = plan.steps[place]
            signature, offsets = self.signatures[step.step_type], [indices[x] for x in step.offsets]
            batch = Batch(step.calls.stop - step.calls.start, buffers.gather(step.reads), offsets)
            run = partial(_with_aliases, aliases, signature)
            if not liveness:
                results = handed = run(batch)
            else:
                values, live = StepValues(plan, place, step), liveness.passes.get().live
                results = liveness.run(run, values, signature, HOST, batch, aliases)  # type: ignore[assignment]
                handed = [
                    liveness.returned([own[live[own]]], [x])[0] if x.requires_grad else x
                    for own, x in zip(values.results, results, strict=True)
                ]
            buffers.add(step.results, results)
            made += zip(step.results, handed, strict=True)
        return made


def _with_aliases(aliases: Aliases, signature: Signature, batch: Batch) -> list[Tensor]:
    with signature.mode.entered(), aliases:
        return [x if isinstance(x, Tensor) else x.rows for x in signature.run(batch)]
