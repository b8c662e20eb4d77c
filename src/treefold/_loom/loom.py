"""A set of batched operations, as one differentiable node of a graph."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

import treefold.graph as tf
from treefold._ir.outcome import Outcome
from treefold._ir.rows import RowType, Slot
from treefold._ir.signature import Batch, Kind, Signature
from treefold._ir.structure import Container
from treefold._ir.tape import merge
from treefold._loom.ops import LoomOp, TypeShape
from treefold._loom.weaver import Weaver, Woven
from treefold._plan.plan import Output
from treefold._ragged.arrays import bounds, ints
from treefold._run.blame import name_example
from treefold._run.executor import Executor
from treefold._torch.mode import current_mode
from treefold.graph._core.dtypes import OPAQUE
from treefold.graph._runtime.run import Run
from treefold.graph._state import foreign


class Loom:
    """Runs the calls that weavers recorded, with all calls of an operation at one depth batched.

    Args:
        max_depth: The longest chain of calls that a weaver accepts.
        named_tensors: Tensors, or `(tensor, tag)`, that weavers can refer to. They get gradients.
        named_ops: The operations by name. This is required.
        batch_inputs: For a kind, a tensor whose rows weavers can refer to.
        extra_type_shapes: Kinds that no operation uses.
        dry_run: Build no computation, for a loom that only makes weavers. Its outputs are zeros.
        parallel_iterations: Ignored.
        back_prop: False turns gradients off.
        swap_memory: Ignored.
        direct_feed_dict: Feed only through `build_feed_dict`.
        loom_input_tensor: Another loom's `input_tensor`, to take its feed.
        weaver_op: Not supported; it must be None.

    Raises:
        TypeError: `named_ops` is missing, two kinds share a tag, or a batch input does not fit.
        ValueError: An operation's results do not fit its output kinds.

    Examples:
        >>> from treefold import loom
        >>> kind = loom.TypeShape("float32", ())
        >>> net = loom.Loom(named_ops={"same": loom.PassThroughLoomOp(kind)})
        >>> w = net.make_weaver()
        >>> net.output_tensor(kind).eval(w.build_feed_dict([w.same(w(np.float32(3)))]))
        array([3.], dtype=float32)
    """

    _is_dry = False

    def __init__(
        self,
        max_depth: int | None = None,
        named_tensors: Mapping[str, Any] | None = None,
        named_ops: Mapping[str, LoomOp] | None = None,
        batch_inputs: Mapping[TypeShape, Any] | None = None,
        extra_type_shapes: Iterable[TypeShape] | None = None,
        dry_run: bool = False,
        parallel_iterations: int | None = None,
        back_prop: bool | None = None,
        swap_memory: bool | None = None,
        direct_feed_dict: bool = False,
        loom_input_tensor: tf.Tensor | None = None,
        weaver_op: None = None,
    ) -> None:
        if named_ops is None or not all(isinstance(x, LoomOp) for x in named_ops.values()):
            raise TypeError("a Loom needs named_ops, a dict of LoomOps")
        if weaver_op is not None or getattr(loom_input_tensor, "dtype", OPAQUE) is not OPAQUE:
            raise TypeError(
                "weaver_op and string tensors are left out; feed what weavers serialize"
            )
        self._max_depth, self._direct = max_depth, direct_feed_dict
        self._ops = {name: (i, named_ops[name]) for i, name in enumerate(sorted(named_ops))}
        listed = [[*op.input_type_shapes, *op.output_type_shapes] for op in named_ops.values()]
        self.type_shapes = sorted(set(extra_type_shapes or ()).union(*listed))
        tags = [kind.tag for kind in self.type_shapes if kind.tag]
        if len(set(tags)) < len(tags):
            raise TypeError(f"each tag must belong to one kind: {self.type_shapes}")
        self._named = {name: _with_kind(x) for name, x in (named_tensors or {}).items()}
        self._batch_inputs = {
            kind: _fitting(x, kind, "a batch input", TypeError)
            for kind, x in (batch_inputs or {}).items()
        }
        self._kinds = {
            *self.type_shapes,
            *self._batch_inputs,
            *(x[1] for x in self._named.values()),
        }
        self._likeness = repr(
            [
                (name, list(op.input_type_shapes), list(op.output_type_shapes))
                for name, (_, op) in self._ops.items()
            ]
        )
        self._likeness += repr(sorted(self._named))
        self._outputs: dict[TypeShape, tf.Tensor] = {}
        self._is_dry = dry_run
        self._fed = (
            foreign.opaque_placeholder("loom_input")
            if loom_input_tensor is None
            else loom_input_tensor
        )
        if dry_run:
            self._outputs = {x: tf.zeros([1, *x.shape], x.dtype) for x in self._kinds}
        else:
            self._build(back_prop is not False)

    @property
    def input_tensor(self) -> tf.Tensor:
        """Feed it one serialized weaver or a list, whose outputs then follow one another."""
        if self._direct:
            raise TypeError("a loom with direct_feed_dict has no input_tensor")
        return self._fed

    def output_tensor(self, type_shape: TypeShape) -> tf.Tensor:
        """Get the graph tensor of the outputs of one kind.

        Args:
            type_shape: The kind.

        Returns:
            A tensor with a row for each such output, in the order they were marked.
        """
        return self._outputs[type_shape]

    def make_weaver(self) -> Weaver:
        """Make an empty weaver for this loom."""
        return Weaver(self, Woven(self._likeness))

    def deserialize_weaver(self, serialized: Woven) -> Weaver:
        """Make a weaver that goes on from a copy of what `Weaver.serialize` gave."""
        (woven,) = self._unpack(serialized)
        return Weaver(self, woven.copy())

    def _build(self, differentiable: bool) -> None:
        self._traced = {name: _trace(name, op) for name, (_, op) in self._ops.items()}
        outside = [x for traced in self._traced.values() for x in traced.outside]
        outside += [*(x for x, _ in self._named.values()), *self._batch_inputs.values()]
        kinds = sorted(self._kinds)
        results = [(tf.as_dtype(kind.dtype), (None, *kind.shape)) for kind in kinds]
        node = foreign.Foreign(
            "Loom", self._compute, self._fed, list(dict.fromkeys(outside)), results, differentiable
        )
        self._outputs = dict(zip(kinds, node.outputs, strict=True))

    def _unpack(self, fed: Any) -> list[Woven]:
        if isinstance(fed, list | tuple | Iterator | np.ndarray):
            items = np.asarray(fed, object).flat if hasattr(fed, "__array__") else fed
            return [x for item in items for x in self._unpack(item)]
        if not isinstance(fed, Woven):
            raise TypeError(f"expected what a weaver serializes, not {fed!r:.60}")
        if fed.loom != self._likeness:
            raise ValueError("this weaver was made by a loom with other operations")
        return [fed]

    def _require_rows(self, weavers: Sequence[Woven], values: foreign.Values) -> None:
        for index, woven in enumerate(weavers):
            for kind, rows in woven.rows.items():
                size, last = len(values[self._batch_inputs[kind]]), max(rows.values())
                if last >= size:
                    error = IndexError(f"the batch input has {size} rows, and no row {last}")
                    name_example(error, index, len(weavers))
                    raise error

    def _compute(self, run: Run, fed: Any, values: foreign.Values) -> list[torch.Tensor]:
        weavers = self._unpack(fed) or [Woven(self._likeness)]
        self._require_rows(weavers, values)
        starts = bounds([x.tape.values for x in weavers]).tolist()
        placed = list(zip(weavers, starts, strict=False))
        devices = [x.device for x in values.values() if not x.is_cpu]
        executor = Executor(len(weavers), devices[0] if devices else torch.device("cpu"))

        def load(
            found: Iterable[tuple[int, Any]], make: Callable[[list[Any]], torch.Tensor]
        ) -> None:
            if by_value := dict(found):
                executor.load(ints(list(by_value)), make(list(by_value.values())))

        outputs = []
        for kind in sorted(self._kinds):
            constants = (
                (start + v, x) for w, start in placed for v, x in w.constants.get(kind, {}).items()
            )
            load(constants, lambda arrays: torch.from_numpy(np.stack(arrays)))
            rows = ((start + v, x) for w, start in placed for v, x in w.rows.get(kind, {}).items())
            load(rows, lambda rows: values[self._batch_inputs[kind]][torch.tensor(rows)])  # noqa: B023
            wanted = [start + v for w, start in placed for v in w.outputs if w.kinds[v] == kind]
            outputs.append(Output(_row_type(kind), ints(wanted)))
        for name, (x, _) in self._named.items():
            uses = ((start + w.named[name], values[x]) for w, start in placed if name in w.named)
            load(uses, torch.stack)
        signatures = [
            _LoomKind(name, partial(self._traced[name], run, values)).signature(op)
            for name, (_, op) in self._ops.items()
        ]
        numbers = [range(len(signatures))] * len(weavers)
        calls = merge([x.tape.calls() for x in weavers], numbers, np.arange(len(weavers)))
        return executor.run(signatures, calls, outputs)


class _LoomKind(Kind):
    def __init__(self, name: str, compute: Callable[..., list[torch.Tensor]]) -> None:
        self._name, self._compute, self.mode = name, compute, current_mode()

    def signature(self, op: LoomOp) -> Signature:
        arguments, results = (
            tuple(Slot(_row_type(kind)) for kind in kinds)
            for kinds in (op.input_type_shapes, op.output_type_shapes)
        )
        return Signature(self, arguments, Outcome(Container(tuple, results)))

    @property
    def name(self) -> str:
        return self._name

    def run(self, signature: Signature, batch: Batch) -> Sequence[torch.Tensor]:
        results = self._compute(*batch.tensors)
        for x, (type, _) in zip(results, signature.results, strict=True):
            if x.shape != (batch.rows, *type.shape):
                raise ValueError(f"{batch.rows} calls for {type} gave shape {list(x.shape)}")
        return [x.to(batch.tensors[0].device) for x in results]


def _row_type(kind: TypeShape) -> RowType:
    return RowType(kind.shape, getattr(torch, kind.dtype))


def _with_kind(given: Any) -> tuple[tf.Tensor, TypeShape]:
    value, tag = given if isinstance(given, tuple) else (given, "")
    x = tf.convert_to_tensor(value)
    return x, TypeShape(tensor=x, tag=tag)


def _fitting(value: Any, kind: TypeShape, what: str, error: type[Exception]) -> tf.Tensor:
    x = tf.convert_to_tensor(value)
    if x.dtype != kind.dtype or not x.shape.is_compatible_with([None, *kind.shape]):
        raise error(f"{what} must be a batch of {kind}, not {x!r}")
    return x


def _trace(name: str, op: LoomOp) -> foreign.Traced:
    def checked(inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        results, kinds = op.instantiate_batch(inputs), op.output_type_shapes
        if not isinstance(results, list | tuple) or len(results) != len(kinds):
            raise ValueError(f"{name} must return a list of {len(kinds)} tensors")
        pairs = zip(results, kinds, strict=True)
        return [_fitting(*pair, f"a result of {name}", ValueError) for pair in pairs]

    kinds = op.input_type_shapes
    return foreign.Traced(checked, [(tf.as_dtype(x.dtype), (None, *x.shape)) for x in kinds])
