"""`Compiler`: a block as a torch module, and as a node of a graph, with one set of weights."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from itertools import starmap
from typing import Any, Self, cast

import torch

import treefold.graph as tf
from treefold._blocks.batch import BlockModel
from treefold._blocks.block import Block, convert_to_block
from treefold._blocks.loom_inputs import Labels, LoomInput, record_in_worker, worker_pool
from treefold._blocks.node import Node
from treefold._blocks.program import Program
from treefold._blocks.types import PY, BroadcastSequenceType, TensorType, parts_of
from treefold._blocks.utilities import EdibleIterator, group_by_batches

_BATCH_SIZE = 100


class Compiler(BlockModel):
    """A block, compiled to run on batches of examples. Make one with `create`.

    In PyTorch it is a module over a list of examples, like the result of `autobatch`. It gives the
    stacked output, with sequences as `Ragged`, or with a `Metric` `(output, metrics)`. In a graph,
    `output_tensors` and `metric_tensors` are fed through `build_feed_dict`.

    An example may be nested a tenth of `max_calls` deep.

    Args:
        **options: The keyword options of `autobatch`.

    Examples:
        >>> model = td.Compiler.create(td.Map(td.Scalar()) >> td.Sum())
        >>> model([[1, 2], [], [3, 4, 5]])
        tensor([ 3.,  0., 12.])
        >>> sess.run(model.output_tensors, model.build_feed_dict([[1, 2], [4]]))
        [array([3., 4.], dtype=float32)]
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(Program(), **options)
        self._options, self._pool = options, None
        self._node: Node | None = None

    @classmethod
    def create(
        cls,
        root_block_like: Any,
        max_depth: int | None = None,
        loom_input_tensor: tf.Tensor | None = None,
        input_tensor: tf.Tensor | None = None,
        parallel_iterations: int | None = None,
        back_prop: bool | None = None,
        swap_memory: bool | None = None,
        **options: Any,
    ) -> Self:
        """Compile a block: `Compiler(**options)`, then `compile`, then `init_loom`.

        Args:
            root_block_like: The block for one example.
            max_depth: The longest chain of operations that an example may need.
            loom_input_tensor: That of a compiler of the same block, to take its feed.
            input_tensor: A tensor whose rows are the examples, in place of a feed.
            parallel_iterations: Ignored.
            back_prop: False turns gradients off.
            swap_memory: Ignored.
            **options: The keyword options of `autobatch`.

        Returns:
            The compiler, ready to call or to feed.
        """
        compiler = cls(**options).compile(root_block_like)
        compiler.init_loom(max_depth, loom_input_tensor, input_tensor, back_prop=back_prop)
        return compiler

    def compile(self, root_block_like: Any) -> Self:  # type: ignore[override]
        """Infer the types and create the weights. This replaces the method of `nn.Module`.

        Args:
            root_block_like: The block for one example.

        Returns:
            This compiler.

        Raises:
            TypeError: The output holds a Python object or an endless sequence, or the model has
                neither an output tensor nor a metric.
            RuntimeError: `init_loom` was called already.
        """
        self._require_loom(False)
        root = convert_to_block(root_block_like)
        program = Program().build(root)
        parts = list(parts_of(root.output_type))
        if PY in parts or any(isinstance(x, BroadcastSequenceType) for x in parts):
            root._out.refuse("no Python object or endless sequence, as the root of a model")
        if not program.metrics and not any(isinstance(x, TensorType) for x in parts):
            root._out.refuse("a tensor, as the root of a model without metrics")
        BlockModel.__init__(self, program, **self._options)
        return self

    def init_loom(
        self,
        max_depth: int | None = None,
        loom_input_tensor: tf.Tensor | None = None,
        input_tensor: tf.Tensor | None = None,
        parallel_iterations: int | None = None,
        back_prop: bool | None = None,
        swap_memory: bool | None = None,
    ) -> None:
        """Join the default graph.

        Args:
            max_depth: The longest chain of operations that an example may need.
            loom_input_tensor: That of a compiler of the same block, to take its feed.
            input_tensor: A tensor whose rows are the examples, in place of a feed.
            parallel_iterations: Ignored.
            back_prop: False turns gradients off.
            swap_memory: Ignored.

        Raises:
            ValueError: Both `loom_input_tensor` and `input_tensor` are given.
            RuntimeError: It is called before `compile`, or twice.
        """
        self._require_loom(False)
        self.root  # noqa: B018
        if loom_input_tensor is not None and input_tensor is not None:
            raise ValueError("give loom_input_tensor or input_tensor, not both")
        self.module.max_depth = max_depth
        self._node = Node(self, loom_input_tensor, input_tensor, back_prop is not False)

    @property
    def root(self) -> Block:
        """The block that was compiled."""
        if "root" not in vars(self.module):
            raise RuntimeError("the compiler has no block yet; call compile first")
        return cast(Block, self.module.root)

    @property
    def is_loom_initialized(self) -> bool:
        """Whether `init_loom` has been called."""
        return self._node is not None

    @property
    def output_tensors(self) -> list[Any]:
        """A tensor for each in the output type, by example. A sequence is `(values, offsets)`."""
        return list(self._loom.tensors[0])

    @property
    def metric_tensors(self) -> OrderedDict[str, tf.Tensor]:
        """A graph tensor for each metric, by sorted name."""
        return OrderedDict(self._loom.tensors[1])

    @property
    def loom_input_tensor(self) -> tf.Tensor:
        """Feed it one loom input, or a list of them."""
        if self._loom.examples is not None:
            raise RuntimeError("this compiler takes its examples from input_tensor, not a feed")
        return self._loom.fed

    @property
    def input_tensor(self) -> tf.Tensor:
        """The tensor of examples that `init_loom` was given."""
        if self._loom.examples is None:
            raise RuntimeError("this compiler was given no input_tensor")
        return self._loom.examples

    def max_depth(self, inp: Any) -> int:
        """The longest chain of operations that an example needs."""
        return self.root.max_depth(inp)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run a list of examples as one batch. Call the compiler to use this."""
        self.root  # noqa: B018
        learns = self._node is None or self._node.differentiable
        with torch.set_grad_enabled(learns and torch.is_grad_enabled()):
            return super().forward(*args, **kwargs)

    def build_feed_dict(
        self,
        examples: Iterable[Any],
        batch_size: int | None = None,
        metric_labels: bool = False,
        ordered: bool = False,
    ) -> Any:
        """Record examples as a feed, which can be run many times.

        Args:
            examples: The examples of one batch.
            batch_size: How many to record at a time. The feed holds all of them in any case.
            metric_labels: Also return the labels of the metrics.
            ordered: Keep the examples in order inside `multiprocessing_pool`.

        Returns:
            The feed, or with `metric_labels` that and a dict of each metric's labels.

        Raises:
            ValueError: Labels are wanted of a model that has both labels and `Cond` or `While`.
        """
        key, examples = self.loom_input_tensor, list(examples)
        size = batch_size or (_BATCH_SIZE if self._pool else len(examples) or 1)
        parts = list(self._loom_inputs(examples, size, 1, metric_labels, ordered))
        feed_dict = {key: [loom_input for loom_input, _ in parts]}
        labels = {
            name: [x for _, found in parts for x in found[name]] for name in self.module.metrics
        }
        return (feed_dict, labels) if metric_labels else feed_dict

    def build_loom_inputs(
        self,
        examples: Iterable[Any],
        metric_labels: bool = False,
        chunk_size: int = 100,
        ordered: bool = False,
    ) -> Iterator[Any]:
        """Record examples one by one, to keep and feed to `loom_input_tensor` in any grouping.

        Args:
            examples: The examples.
            metric_labels: Also give the labels of the metrics.
            chunk_size: How many examples a worker takes at a time.
            ordered: Keep the examples in order inside `multiprocessing_pool`.

        Returns:
            A lazy iterator of loom inputs, or with `metric_labels` of `(input, labels)`.
        """
        parts = self._loom_inputs(examples, 1, chunk_size, metric_labels, ordered)
        return parts if metric_labels else EdibleIterator(x for x, _ in parts)

    def build_loom_input_batched(
        self,
        examples: Iterable[Any],
        batch_size: int | None = None,
        metric_labels: bool = False,
        ordered: bool = False,
    ) -> Iterator[Any]:
        """Record examples in groups, with one loom input for each group.

        Args:
            examples: The examples.
            batch_size: The examples in a group, by default 100.
            metric_labels: Also give the labels of the metrics.
            ordered: Keep the groups in order inside `multiprocessing_pool`.

        Returns:
            A lazy iterator that can be fed, or with `metric_labels` one of `(input, labels)`.
        """
        size = _BATCH_SIZE if batch_size is None else batch_size
        parts = self._loom_inputs(examples, size, 1, metric_labels, ordered)
        return parts if metric_labels else EdibleIterator(x for x, _ in parts)

    @property
    def pool(self) -> Any:
        """The worker pool inside `multiprocessing_pool`, and otherwise None."""
        return self._pool

    @contextmanager
    def multiprocessing_pool(self, processes: int | None = None) -> Iterator[None]:
        """Open a context in which workers record the examples, out of order unless `ordered`.

        Args:
            processes: The number of worker processes, by default one for each CPU.
        """
        self._require_loom(True)
        before = self._pool
        try:
            with worker_pool(self, processes) as self._pool:  # type: ignore[assignment]
                yield
        finally:
            self._pool = before

    def _loom_inputs(
        self, examples: Iterable[Any], size: int, chunk: int, labelled: bool, ordered: bool
    ) -> Iterator[tuple[LoomInput, Labels]]:
        maker, program = self._loom.maker, self.module
        if labelled and program.labelled and program.branches:
            raise ValueError("with Cond or While, a model's labels are not known before it runs")
        total = len(examples) if isinstance(examples, Sized) else None
        batches = enumerate(group_by_batches(iter(examples), size))
        tasks = ((batch, index * size, total) for index, batch in batches)
        if self._pool is None:
            return starmap(maker.record, tasks)
        return (self._pool.imap if ordered else self._pool.imap_unordered)(
            record_in_worker, tasks, chunk
        )

    @property
    def _loom(self) -> Node:
        self._require_loom(True)
        assert self._node is not None
        return self._node

    def _require_loom(self, wanted: bool) -> None:
        if self.is_loom_initialized != wanted:
            raise RuntimeError(f"this can only be done {'after' if wanted else 'before'} init_loom")

    def __setattr__(self, name: str, value: Any) -> None:
        torch.nn.Module.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_pool": None}

    def __repr__(self) -> str:
        return f"Compiler({vars(self.module).get('root', '')})"
