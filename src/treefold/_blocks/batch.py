"""A program over a batch of examples, whose results are stacked as its types say."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from treefold._blocks.program import Program, Recorded, on_tensors
from treefold._blocks.run import row_type
from treefold._blocks.types import ResultType, SequenceType, TensorType, TupleType
from treefold._ir.values import Setting
from treefold._model.base import MAX_CALLS
from treefold._model.model import Autobatch
from treefold._model.results import Assemble, Results
from treefold._ops.namespace import Namespace
from treefold._ragged.arrays import Ints, owners


class BlockModel(Autobatch):
    module: Program
    _is_traced_by_default = False  # blocks are all operations

    def __init__(
        self,
        program: Program,
        *,
        stack: bool = True,
        fuse: bool | None = None,
        max_rows: int | None = None,
        max_examples: int | None = None,
        max_calls: int | None = MAX_CALLS,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(program.record, stack, fuse, max_rows, max_examples, max_calls, device)

    def _setting(self, namespace: Namespace, examples: Sequence[Any] = ()) -> Setting:
        return super()._setting(namespace)._replace(dtype=self.module.floats)

    def _may_loop(self, setting: Setting) -> bool:
        return False

    def _separate(self, results: Results, returned: Sequence[Recorded]) -> Assemble:
        return _separate(self.module, results, returned)

    def _stacked(self, results: Results, returned: Sequence[Recorded]) -> Assemble:
        program = self.module
        outputs = [x[0] for x in returned]
        output = _stack(results, program.root.output_type, outputs, np.arange(len(outputs)))
        metrics = _metrics(program, results, returned)
        if not metrics:
            return output
        return lambda found: (output(found), {name: x(found) for name, x in metrics.items()})


def _metrics(
    program: Program, results: Results, returned: Sequence[Recorded]
) -> dict[str, Assemble]:
    metrics = {}
    for name, found in program.metrics.items():
        lists = [x[1].get(name, ()) for x in returned]
        examples = owners(np.array(list(map(len, lists)), np.int64))
        metrics[name] = results.packed(lists, np.arange(len(lists))) or _stack(
            results, found, list(chain.from_iterable(lists)), examples
        )
    return metrics


def _stack(results: Results, found: ResultType, items: Sequence[Any], examples: Ints) -> Assemble:
    """`examples` says whose each item is."""
    if isinstance(found, TensorType):
        return results.tensor(items, examples, row_type(found, results.setting.dtype))
    if isinstance(found, TupleType):
        parts = [_stack(results, x, [y[i] for y in items], examples) for i, x in enumerate(found)]
        return lambda tensors: tuple(part(tensors) for part in parts)
    if not isinstance(found, SequenceType):
        return lambda _: None
    lengths = list(map(len, items))
    members = _stack(results, found.element_type, [*chain(*items)], examples.repeat(lengths))
    return results.grouped(members, lengths)


def _separate(program: Program, results: Results, returned: Sequence[Recorded]) -> Assemble:
    """A result for each example, in which sequences are lists."""
    found = program.root.output_type
    values: list[Any] = []
    for x in returned:
        values.append([])
        on_tensors(found, lambda _, value: values[-1].append(value), x[0])
    separate, metrics = results.separate(values), _metrics(program, results, returned)

    def assemble(tensors: Sequence[torch.Tensor]) -> list[Any]:
        real = chain.from_iterable(separate(tensors))
        outputs = [on_tensors(found, lambda *_: next(real), x[0]) for x in returned]
        if not metrics:
            return outputs
        parts = {
            name: stack(tensors).split([len(x[1].get(name, ())) for x in returned])
            for name, stack in metrics.items()
        }
        return [(x, {name: parts[name][i] for name in parts}) for i, x in enumerate(outputs)]

    return assemble
