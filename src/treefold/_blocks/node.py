"""A compiled block as one differentiable operation of a graph."""

from functools import cached_property
from typing import Any

import torch

import treefold.graph as tf
from treefold._blocks.batch import BlockModel
from treefold._blocks.loom_inputs import InputMaker
from treefold._blocks.types import ResultType, SequenceType, TensorType, TupleType
from treefold._model.ways import run_batch
from treefold._ragged.ragged import Ragged
from treefold.graph._core.convert import convert
from treefold.graph._core.dtypes import ALL, OPAQUE
from treefold.graph._core.nest import flatten, pack
from treefold.graph._runtime.run import Run
from treefold.graph._state.foreign import Foreign, Values, borrow, opaque_placeholder
from treefold.graph._state.variables import top_level


class Node:
    """It joins the graph when first asked for, so a model that only torch uses leaves no trace."""

    def __init__(
        self, model: BlockModel, fed: tf.Tensor | None, examples: Any, differentiable: bool
    ) -> None:
        self._model, self.differentiable = model, differentiable
        self.examples = None if examples is None else convert(examples)
        given = [*model.module.graph_tensors, *(x for x in (fed, self.examples) if x is not None)]
        self._graph = given[0].graph if given else tf.get_default_graph()
        if fed is not None:
            if getattr(fed, "dtype", None) is not OPAQUE:
                raise TypeError("loom_input_tensor must be that of another compiler")
            self.fed = fed

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes a node of its own, and takes the graph along only if the model uses it."""
        kept = {name: vars(self)[name] for name in ("_model", "differentiable", "examples")}
        uses_graph = self._model.module.graph_tensors or self.examples is not None
        return kept | {"_graph": self._graph if uses_graph else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _graph=state["_graph"] or tf.get_default_graph())

    @cached_property
    def maker(self) -> InputMaker:
        return InputMaker(self._model)

    @cached_property
    def fed(self) -> tf.Tensor:
        with self._graph.as_default():
            return opaque_placeholder("loom_input")

    @cached_property
    def tensors(self) -> tuple[list[Any], dict[str, tf.Tensor]]:
        """The outputs and the metrics."""
        program = self._model.module
        form = _form(program.root.output_type), {n: _form(x)[0] for n, x in program.metrics.items()}
        results = [(tf.as_dtype(x.dtype), (None, *x.shape)) for x in flatten(form)]
        with self._graph.as_default(), top_level():
            weights = [*program.layers.named_parameters(), *program.layers.named_buffers()]
            weights += [(f"parameter_{i}", x) for i, x in enumerate(program.loose_parameters)]
            self._borrowed = [
                borrow(x, f"Compiler/{name}")._first_read
                for name, x in weights
                if any(x.dtype is dtype._torch for dtype in ALL)
            ]
            outside = list(dict.fromkeys([*program.graph_tensors, *self._borrowed]))
            given = self.fed if self.examples is None else self.examples
            node = Foreign("Loom", self._compute, given, outside, results, self.differentiable)
        tensors: tuple[list[Any], dict[str, tf.Tensor]] = pack(form, node.outputs)
        return tensors

    def _compute(self, run: Run, given: Any, values: Values) -> list[torch.Tensor]:
        model, program = self._model, self._model.module
        for x in self._borrowed:
            if not x._is_number and values[x].data_ptr() != x._variable._parameter.data_ptr():
                raise ValueError(f"{x.name} is a torch module's own weight, so it cannot be fed")
        examples = self.maker.unpack(given) if self.examples is None else list(given)
        stacking = BlockModel(program, max_rows=model._max_rows, max_calls=model._max_calls)
        stacking._fuse, stacking._fuser = model._fuse, model._fuser
        result = run_batch(stacking, [(x,) for x in examples], {}, program.scratch(run, values))
        output, metrics = result if program.metrics else (result, {})
        pairs = zip(flatten((_tensors(output), metrics)), flatten(self.tensors), strict=True)
        return [x.to("cpu", y.dtype._torch) for x, y in pairs]


def _form(found: ResultType) -> list[Any]:
    """An entry for each tensor: its type, inside `(..., offsets)` for each sequence around it."""
    if isinstance(found, TupleType):
        return [entry for item in found for entry in _form(item)]
    if isinstance(found, SequenceType):
        return [(entry, TensorType((), "int64")) for entry in _form(found.element_type)]
    return [found] if isinstance(found, TensorType) else []


def _tensors(result: Any) -> list[Any]:
    if isinstance(result, tuple):
        return [entry for item in result for entry in _tensors(item)]
    if isinstance(result, Ragged):
        return [(entry, result.offsets) for entry in _tensors(result.values)]
    return [] if result is None else [result]
