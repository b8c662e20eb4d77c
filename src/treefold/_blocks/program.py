"""Compile a block once: settle its types, find its weights, and turn it into closures."""

import re
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from treefold._blocks.compilable import Closure, Compilable
from treefold._blocks.functions import BatchFunction
from treefold._blocks.run import BlockOperation, MeasuredRun, Run
from treefold._blocks.settling import metric_types, settle_types
from treefold._blocks.trail import add_notes
from treefold._blocks.types import PY, ResultType, TensorType
from treefold._eager.recorder import apart, running
from treefold._model.model import autobatch
from treefold._model.operation import batched
from treefold._ops.context import context
from treefold._state.reach import Wraps
from treefold._torch.mode import TRAINING
from treefold.graph._runtime.plan import Plan
from treefold.graph._runtime.run import Run as GraphRun
from treefold.graph._state import foreign

Outside = tuple[GraphRun, foreign.Values]


Recorded = tuple[Any, dict[str, list[Any]], dict[str, list[Any]]]
"""What one example gives: its output, metrics and labels. Plain, since weaves store it."""


class Program(Wraps, nn.Module):
    """A compiled block, as a module for one example.

    Its `layers` and `variables` are numbered in the order the block uses them, so their names do
    not depend on what else was built.
    """

    root: Compilable
    wirings: int
    metrics: dict[str, TensorType]
    max_depth: int | None
    _keys: dict[str, Any]
    _needs_recorder = True

    def __init__(self) -> None:
        super().__init__()
        self.layers, self.variables = nn.ModuleList(), nn.ParameterDict()
        self.floats, self.max_depth = torch.float32, None
        self._operations: dict[Hashable, BlockOperation] = {}
        self._store = foreign.OwnStore()

    def build(self, root: Compilable, input_type: ResultType = PY) -> Self:
        with apart():
            blocks = settle_types(root, input_type)
            vars(self).update(root=root, wirings=Compilable._wirings, metrics=metric_types(blocks))
            vars(self)["_blocks"] = blocks
            self.branches = any(block._branches for block in blocks)
            self.labelled = any((metric := block._metric()) and metric[1] for block in blocks)
            self._closure  # noqa: B018
            functions = [operation.batch_function for operation in self._operations.values()]
            traced = [x.compute for x in functions if isinstance(x.compute, foreign.Traced)]
            self.graph_tensors = list(dict.fromkeys(x for each in traced for x in each.outside))
            if len({x.graph for x in self.graph_tensors}) > 1:
                raise ValueError("the block's layers and tensors belong to different graphs")
            self._plan = Plan(self.graph_tensors, [])
            self._register(functions)
        return self

    def _wrapped(self) -> list[object]:
        """The user's functions of Python values, such as that of an `InputTransform`."""
        held = [x for block in vars(self).get("_blocks", ()) for x in vars(block).values()]
        return [x for x in held if callable(x) and not isinstance(x, nn.Module)]

    def _register(self, functions: list[BatchFunction]) -> None:
        modules = {id(x): x for function in functions for x in function.modules}
        self.layers.extend(modules.values())
        seen, self._keys = set(map(id, self.parameters())), {}
        loose = {
            id(x): x for function in functions for x in function.parameters if id(x) not in seen
        }
        self.loose_parameters = list(loose.values())
        for function in functions:
            variables = foreign.variables_behind(getattr(function.compute, "outside", []))
            named: list[Any] = [(x.op.name, foreign.parameter_of(x), x) for x in variables]
            named += [("parameter", x, None) for x in function.parameters]
            for name, weight, variable in named:
                if id(weight) not in seen and isinstance(weight, nn.Parameter):
                    seen.add(id(weight))
                    name = re.sub(r".*/|_\d+$|\.", "", name)
                    self.variables[key := f"{len(self.variables)}_{name}"] = weight
                    self._keys.update({key: variable} if variable is not None else {})

    @cached_property
    def _closure(self) -> Closure:
        self._closures: dict[Compilable, Closure] = {}
        self._later: list[tuple[Compilable, list[Closure]]] = []
        closure = self.closure(self.root)
        for block, place in self._later:
            place.append(self.closure(block))
        del self._closures, self._later
        return closure

    def closure(self, block: Compilable) -> Closure:
        if block not in self._closures:
            self._closures[block] = block._compile(self)
        return self._closures[block]

    def later(self, block: Compilable) -> list[Closure]:
        """A list that will hold the closure of a block, which may be the one being compiled."""
        self._later.append((block, []))
        return self._later[-1][1]

    def operation(
        self, key: Hashable, title: str, function: BatchFunction, input_type: ResultType
    ) -> BlockOperation:
        """The one operation for all blocks with this key. Weaves and reports use its title."""
        if key not in self._operations:
            self._operations[key] = BlockOperation(self, function, input_type)
            name = title = title.replace(".", "_")
            while hasattr(self, name):
                name = f"{title}_{int(name.removeprefix(title)[1:] or 0) + 1}"
            vars(self)[name] = batched(self._operations[key])
        return self._operations[key]

    def outside(self) -> Outside:
        """The values of `graph_tensors` in this batch: a session's, or else the model's own."""
        scratch = {} if context.scratch is None else context.scratch
        if self not in scratch:
            for key, variable in self._keys.items():  # as `assign=True` replaces them
                variable._parameter = self.variables[key]
            with TRAINING.entered():
                values = self._plan(run := GraphRun(self._store))
            scratch[self] = run, dict(zip(self.graph_tensors, values, strict=True))
        found: Outside = scratch[self]
        return found

    def scratch(self, run: GraphRun, values: foreign.Values) -> dict[Any, Outside]:
        """What gives a batch a session's values, whose floats are float32 whatever the model's."""
        wide = [x for x, y in values.items() if torch.is_tensor(y) and y.dtype is torch.float32]
        return {self: (run, {**values, **{x: values[x].to(self.floats) for x in wide}})}

    def record(self, *inputs: Any) -> Recorded:
        """Record one example of a batch, whose values stay bare numbers until it ends."""
        example = inputs[0] if len(inputs) == 1 else inputs
        if type(example) is Tensor and not example.requires_grad:
            example = example.numpy(force=True)[()]  # a tensor would be a key by its identity
        if not (recorder := running.recorder):
            alone: Recorded = autobatch(self.record, stack=False, max_rows=1)([example])[0]
            return alone
        recorder.builder.pins += 1
        if self.max_depth is None:
            return self.apply_to(Run(recorder), example)
        recorded = self.apply_to(run := MeasuredRun(recorder), example)
        if run.depth > self.max_depth:
            raise AssertionError(
                f"the example needs depth {run.depth}, and max_depth is {self.max_depth}"
            )
        return recorded

    def apply_to(self, run: Run, value: Any) -> Recorded:
        try:
            return self._closure(run, value), dict(run.metrics), dict(run.labels)
        except Exception as error:
            if error is not run.recorder.evaluator.failure:  # which may be another example's
                add_notes(error, self.root)
            raise

    def forward(self, value: Any) -> Any:
        """The block's result for one example; with metrics, that and a list for each."""
        if not (recorder := running.recorder):
            return autobatch(self, stack=False)([value])[0]
        run = Run(recorder)
        recorder.builder.pins += 1
        try:
            value = on_tensors(self.root.input_type, run.take, value)
            output, metrics, _ = self.apply_to(run, value)
        finally:
            recorder.builder.pins -= 1
        output = on_tensors(self.root.output_type, lambda _, x: run.give(x), output)
        lists = {name: list(map(run.give, metrics.get(name, ()))) for name in self.metrics}
        return (output, lists) if lists else output

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.floats = fn(torch.empty(0, dtype=self.floats)).dtype
        for block in vars(self).get("_blocks", ()):
            block._floats = self.floats
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {name: x for name, x in vars(self).items() if name != "_closure"}
        return state | {"_store": foreign.OwnStore()}


def on_tensors(found: ResultType, function: Callable[[Any, Any], Any], value: Any) -> Any:
    """Replace each tensor in a value by `function(type, tensor)`."""
    return found._map(lambda kind, x: x if kind == PY else function(kind, x), value)
