"""Run parts of a graph, with NumPy values going in and out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Self

import numpy as np
import torch

from treefold.graph._core.convert import to_array
from treefold.graph._core.dims import compatible, show
from treefold.graph._core.dtypes import OPAQUE, string
from treefold.graph._core.graph import Graph, defaults, get_default_graph, pushed
from treefold.graph._core.nest import flatten, pack
from treefold.graph._core.tensor import Operand, Operation, Tensor, operation_of
from treefold.graph._ops.slices import IndexedSlices, IndexedSlicesValue
from treefold.graph._runtime.partial import PartialRun
from treefold.graph._runtime.plan import Plan
from treefold.graph._runtime.run import Run, Store
from treefold.graph._state.variables import Variable


class ConfigProto:
    """Accepts any setting, such as `gpu_options.allow_growth`, and ignores it.

    Args:
        **ignored: Settings, which become attributes.

    Examples:
        >>> config = tf.ConfigProto(allow_soft_placement=True)
        >>> config.gpu_options.allow_growth = True
        >>> tf.Session(config=config).run(tf.constant(1)).tolist()
        1
    """

    def __init__(self, **ignored: Any) -> None:
        vars(self).update(ignored)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, ConfigProto())

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value


class GPUOptions(ConfigProto):
    """Accepts any setting, and ignores it.

    Args:
        **ignored: Settings, which become attributes.

    Examples:
        >>> tf.GPUOptions(allow_growth=True).allow_growth
        True
    """


class Session:
    """The values of a graph's variables, and the means to run its operations.

    In a `with` block, it and its graph are the defaults. It closes at the end.

    Args:
        target: Must be "", as sessions run in this process.
        graph: By default, the default graph.
        config: Ignored.

    Raises:
        ValueError: If `target` is not "".

    Examples:
        >>> x = tf.placeholder(tf.int32, [None])
        >>> with tf.Session() as sess:
        ...     sess.run({"double": 2 * x}, {x: [1, 2]})
        {'double': array([2, 4], dtype=int32)}
    """

    _after_run: Callable[["Session"], None] | None = None

    def __init__(self, target: str = "", graph: Graph | None = None, config: Any = None) -> None:
        if target:
            raise ValueError(f"sessions run in this process, so target must be '', not {target!r}")
        if not isinstance(graph, Graph | None):
            raise TypeError(f"graph must be a tf.Graph, not {graph!r:.60}")
        self.graph = graph or get_default_graph()
        self._store: Store | None = Store()
        self._plans: dict[Any, Plan] = {}
        self._defaults = ExitStack()

    def run(
        self,
        fetches: Any,
        feed_dict: Mapping[Any, Any] | None = None,
        options: Any = None,
        run_metadata: Any = None,
    ) -> Any:
        """Run what the fetches need.

        Args:
            fetches: A tensor, variable, operation or name, or lists, tuples and dicts of them.
            feed_dict: Values by tensor or name. A fed tensor cuts off the operations behind it.
            options: Ignored.
            run_metadata: Ignored.

        Returns:
            NumPy values in the same containers, with None for each operation.

        Raises:
            TypeError: If a fetch or a key of `feed_dict` is of the wrong kind.
            ValueError: If a fed value's shape does not fit, or a fetch is in another graph, a
                branch or a loop.
            RuntimeError: If the session is closed.
            tf.errors.FailedPreconditionError: If it reads a variable that has no value.
        """
        run, leaves = self._start(), flatten(fetches)
        targets = [part for x in leaves for part in _parts(x)]
        with torch.inference_mode(False):
            values = iter([to_numpy(x) for x in self._compute(run, targets, feed_dict)])
            run.commit()
        if self._after_run:
            self._after_run(self)
        return pack(fetches, [_whole(x, values) for x in leaves])

    def partial_run_setup(self, fetches: Any, feeds: Any = None) -> PartialRun:
        """Begin a run that is fed and fetched in stages.

        Args:
            fetches: All that will be fetched.
            feeds: All the tensors that will be fed.

        Returns:
            A handle for `partial_run`.
        """
        targets = [self._target(part) for x in flatten(fetches) for part in _parts(x)]
        fed: Any = [self._target(x) for x in flatten([] if feeds is None else feeds)]
        return PartialRun(self._start(), targets, fed, self._plans)

    def partial_run(
        self, handle: PartialRun, fetches: Any, feed_dict: Mapping[Any, Any] | None = None
    ) -> Any:
        """Go on with a run as far as these fetches need. No operation runs twice.

        Args:
            handle: What `partial_run_setup` gave.
            fetches: Some of the fetches named there.
            feed_dict: Values for some of the feeds named there.

        Returns:
            The values, as from `run`.

        Raises:
            tf.errors.InvalidArgumentError: If a fetch or feed was not named or has been used
                already, or a feed is missing.

        Examples:
            >>> a, b = tf.placeholder(tf.int32), tf.placeholder(tf.int32)
            >>> handle = sess.partial_run_setup([double := 2 * a, total := double + b], [a, b])
            >>> first = sess.partial_run(handle, double, {a: 3})
            >>> sess.partial_run(handle, total, {b: first}).tolist()
            12
        """
        leaves = flatten(fetches)
        targets = [self._target(part) for x in leaves for part in _parts(x)]
        with torch.inference_mode(False):
            values = iter([to_numpy(x) for x in handle(targets, self._feeds(feed_dict or {}))])
        return pack(fetches, [_whole(x, values) for x in leaves])

    def as_default(self) -> AbstractContextManager["Session"]:
        """Make this the session of `eval`, without closing it afterwards."""
        return pushed(defaults.sessions, self)

    def close(self) -> None:
        """Drop the variables' values. After it, `run` raises `RuntimeError`."""
        self._store = None
        self._plans.clear()

    def __enter__(self) -> Self:
        self._defaults.enter_context(self.graph.as_default())
        self._defaults.enter_context(self.as_default())
        return self

    def __exit__(self, *_: object) -> None:
        self._defaults.close()
        self.close()

    def _start(self) -> Run:
        if self._store is None:
            raise RuntimeError("this session is closed")
        return Run(self._store)

    def _compute(self, run: Run, fetches: Sequence[Any], feed_dict: Any) -> list[Any]:
        targets, feeds = tuple(map(self._target, fetches)), self._feeds(feed_dict or {})
        key = targets, tuple(feeds)
        if key not in self._plans:
            self._plans[key] = Plan(*key)
        with torch.set_grad_enabled(self._plans[key].differentiates):
            return self._plans[key](run, *feeds.values())

    def _target(self, x: Any) -> Tensor | Operation:
        if isinstance(x, str):
            graph = self.graph
            try:
                x = graph.get_tensor_by_name(x) if ":" in x else graph.get_operation_by_name(x)
            except KeyError as error:
                raise ValueError(*error.args) from None
        target = x._first_read if isinstance(x, Variable) else x
        if not isinstance(target, Tensor | Operation):
            raise TypeError(f"a fetch is a tensor, variable, operation or name, not {x!r:.60}")
        if target.graph is not self.graph:
            raise ValueError(f"{x!r} belongs to another graph than the session")
        if operation_of(target)._region:
            raise ValueError(f"{x!r} is inside a branch or loop, so it cannot be fetched or fed")
        return target

    def _feeds(self, feed_dict: Mapping[Any, Any]) -> dict[Tensor, Any]:
        feeds = {}
        for keys, values in feed_dict.items():
            for key, value in zip(flatten(keys), flatten(values, keys), strict=True):
                if isinstance(key, str):
                    try:
                        key = self.graph.get_tensor_by_name(key)
                    except (KeyError, ValueError) as error:
                        raise TypeError(f"cannot feed {key!r}: {error.args[0]}") from None
                if not isinstance(key, Tensor | Variable) or key.graph is not self.graph:
                    raise TypeError(f"feed key {key!r:.80} is no tensor of the session's graph")
                tensor: Any = self._target(key)
                if not tensor._feedable:
                    raise ValueError(
                        f"{tensor!r} was read at build as an axis, so it cannot be fed"
                    )
                feeds[tensor] = fed_value(tensor, value)
        return feeds


class InteractiveSession(Session):
    """A session that is the default until it is closed.

    Args:
        target: Must be "", as sessions run in this process.
        graph: If given, it is the default graph until then too.
        config: Ignored.

    Examples:
        >>> session = tf.InteractiveSession()
        >>> tf.get_default_session() is session
        True
        >>> session.close()
    """

    def __init__(self, target: str = "", graph: Graph | None = None, config: Any = None) -> None:
        super().__init__(target, graph, config)
        if graph:
            self._defaults.enter_context(graph.as_default())
        self._defaults.enter_context(self.as_default())

    def close(self) -> None:
        """Stop being the default, and drop the variables' values."""
        self._defaults.close()
        super().close()


def _parts(x: Any) -> list[Any]:
    if not isinstance(x, IndexedSlices):
        return [x]
    return [part for part in (x.values, x.indices, x.dense_shape) if part is not None]


def _whole(x: Any, values: Iterator[Any]) -> Any:
    if not isinstance(x, IndexedSlices):
        return next(values)
    return IndexedSlicesValue(*[next(values) for _ in _parts(x)])


def fed_value(tensor: Tensor, value: Any) -> Any:
    if isinstance(value, Operand):
        raise TypeError(f"{tensor.name} must be fed numbers or an array, not {value!r}")
    if tensor.dtype is OPAQUE:
        return value
    try:
        is_text = tensor.dtype is string
        array = to_array(value, string) if is_text else np.asarray(value, tensor.dtype.name).copy()
    except (TypeError, ValueError, OverflowError) as error:
        error.add_note(f"  fed to: {tensor!r}")
        raise
    if not compatible(array.shape, tensor._dims):
        raise ValueError(f"a value of shape {show(array.shape)} cannot be fed to {tensor!r}")
    return array if is_text else array.item() if tensor._is_number else torch.from_numpy(array)


def to_numpy(value: Any) -> Any:
    """A copy, and a scalar at rank 0."""
    value = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
    return value.copy()[()] if isinstance(value, np.ndarray) else value
