"""Declare an operation: a torch function, and a rule for the shape of its result."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, ParamSpec, TypeVar

import torch

from treefold.graph._core.dims import Dims, is_known, product
from treefold.graph._core.dtypes import INDICES, ONLY_COMPARED, DType, string
from treefold.graph._core.graph import Graph, get_default_graph
from treefold.graph._core.nest import flatten
from treefold.graph._core.tensor import OPERATORS, RUN, Operand, Operation, Plain, Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_MAX_FOLDED = 64
_FOR_STRINGS = "Const", "Placeholder", "Identity", "Shape", "equal", "not_equal"
_TUNING = """aggregation_method colocate_gradients_with_ops gate_gradients use_locking sharded
validate_indices validate_shape a_is_sparse b_is_sparse caching_device use_resource swap_memory
partition_strategy write_meta_graph write_version save_relative_paths"""
_IGNORED = frozenset(_TUNING.split())


def graph_of(values: Any) -> Graph:
    """The graph of the first tensor, or the like, in a nesting. Without one, the default graph."""
    graphs = (getattr(x, "graph", None) for x in flatten(values))
    return next((x for x in graphs if isinstance(x, Graph)), None) or get_default_graph()


def untuned(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Accept, and ignore, the keywords that only tune how TensorFlow works."""

    @functools.wraps(function)
    def without(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        for name in _IGNORED.intersection(kwargs):
            del kwargs[name]
        return function(*args, **kwargs)

    return without


def builds(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a function add its operations, constants included, to the graph of its arguments."""

    @functools.wraps(function)
    def in_graph(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if (graph := graph_of([args, *kwargs.values()])) is get_default_graph():
            return function(*args, **kwargs)
        with graph.as_default():
            return function(*args, **kwargs)

    return untuned(in_graph)


def make(
    kind: str,
    compute: Callable[..., Any],
    arguments: Sequence[Any],
    dtype: DType,
    shape: Dims | Callable[..., Dims],
    name: str | None = None,
    *,
    check: bool = False,
    differentiable: bool = True,
) -> Tensor:
    """An operation with one result.

    A rule for `shape` takes the arguments as they are known at build: shapes for tensors, and None
    for unknown numbers. With `check`, it sees them again in each run, for where torch would accept
    what TensorFlow refuses.
    """
    dtypes = [dtype, *(x.dtype for x in arguments if isinstance(x, Tensor))]
    if kind not in _FOR_STRINGS and any(x is string for x in dtypes):
        raise TypeError(f"{kind}: {ONLY_COMPARED}")
    if callable(shape):
        compute = checked(compute, shape, arguments) if check else compute
        shape = infer(kind, shape, arguments)
    results = [(dtype, shape)]
    operation = Operation(kind, name, compute, arguments, results, differentiable=differentiable)
    y = fold(operation)[0]
    if dtype.is_floating and (gradient := operation.graph._place.overrides.get(kind.lower())):
        y = OPERATORS["override"](y, gradient)
    return y


def fold(operation: Operation) -> list[Tensor]:
    """Its outputs. A few integers that follow from known ones become known, as shapes need."""
    outputs, arguments, compute = operation.outputs[:], operation._arguments, operation._compute
    small = all(x.dtype in INDICES and len(x._dims or ()) < 2 and _is_small(x) for x in outputs)
    known = all(x._hint is not None and None not in flatten(x._hint) for x in operation.inputs)
    if compute and small and known and not any(x is RUN for x in arguments):
        with suppress(Exception):  # the run reports it, if it is ever needed
            values = compute(*map(_known_value, arguments))
            for x, value in zip(outputs, values if operation._many else [values], strict=True):
                x._hint = value if isinstance(value, int) else value.tolist()
    return outputs


def _is_small(x: Tensor) -> bool:
    return (size := product(x._dims)) is not None and size <= _MAX_FOLDED


def _known_value(x: Any) -> Any:
    return torch.tensor(x._hint, dtype=x.dtype._torch) if isinstance(x, Tensor) else static(x)


def infer(kind: str, rule: Callable[..., Result], arguments: Sequence[Any]) -> Result:
    try:
        return rule(*map(static, arguments))
    except ValueError as error:
        raise ValueError(f"{kind}: {error}") from None


def static(argument: Any) -> Any:
    """An argument as a rule sees it at build."""
    if not isinstance(argument, Plain):
        return argument._dims if isinstance(argument, Tensor) else argument
    hint, dims = argument.tensor._hint, argument.tensor._dims
    return [None] * dims[0] if hint is None and dims and dims[0] is not None else hint


def checked(
    compute: Callable[..., Any], rule: Callable[..., Any], arguments: Sequence[Any]
) -> Callable[..., Any]:
    settled = all(
        is_known(x._dims) if isinstance(x, Tensor) else not isinstance(x, Plain) for x in arguments
    )
    return compute if settled else functools.partial(_check_then_compute, rule, compute)


def _check_then_compute(rule: Callable[..., Any], compute: Callable[..., Any], *values: Any) -> Any:
    rule(*[x.shape if isinstance(x, torch.Tensor) else x for x in values])
    return compute(*values)


def same(x: Result) -> Result:
    return x


@contextmanager
def name_scope(
    name: str | None, default_name: str | None = None, values: Iterable[Any] | None = None
) -> Iterator[str]:
    """Prefix the names of the operations built inside. `values` choose the graph.

    Args:
        name: The prefix, made unique. If it and `default_name` are None, the prefix is cleared.
        default_name: Used if `name` is None.
        values: Tensors whose graph becomes the default inside.

    Yields:
        The whole prefix, which ends in a slash unless it is empty.

    Examples:
        >>> with tf.name_scope("encoder"):
        ...     tf.constant(1, name="one").name
        'encoder/one:0'
    """
    graph, name = graph_of(list(values or ())), default_name if name is None else name
    prefix = graph._unique(name) + "/" if name else ""
    with graph.as_default(), graph._at(prefix=prefix):
        yield prefix


def control_dependencies(control_inputs: Iterable[Any] | None) -> AbstractContextManager[None]:
    """Make the operations built inside run after these, and cause them to run.

    Args:
        control_inputs: Operations or tensors. None clears those of the blocks around it.

    Returns:
        A context manager.

    Raises:
        TypeError: If one is neither an operation nor a tensor.
        ValueError: If one belongs to another graph than the default.

    Examples:
        >>> v = tf.Variable(0)
        >>> with tf.control_dependencies([v.assign(5)]):
        ...     tf.identity(v).eval().tolist()
        5
    """
    graph = get_default_graph()
    if control_inputs is None:
        return graph._at(after=())
    return graph._at(after=(*graph._place.after, *map(_runnable, control_inputs)))


def _runnable(x: Any) -> Tensor | Operation:
    if not isinstance(x, Operand | Operation):
        raise TypeError(f"only operations and tensors can be waited for, not {x!r:.60}")
    if x.graph is not get_default_graph():
        raise ValueError(f"{x!r} belongs to another graph")
    return x._as_tensor() if isinstance(x, Operand) else x


@builds
def group(*inputs: Any, name: str | None = None) -> Operation:
    """An operation that runs all its arguments.

    Args:
        *inputs: Operations or tensors, in any nesting.

    Returns:
        The operation. Fetching it gives None.

    Examples:
        >>> a, b = tf.Variable(0), tf.Variable(0)
        >>> tf.group(a.assign(1), b.assign(2)).run()
        >>> (a + b).eval().tolist()
        3
    """
    with control_dependencies(flatten(inputs)):
        return no_op(name or "group_deps")


def no_op(name: str | None = None) -> Operation:
    """An operation that does nothing but wait for its control dependencies.

    Returns:
        The operation. Fetching it gives None.

    Examples:
        >>> print(sess.run(tf.no_op()))
        None
    """
    return Operation("NoOp", name)
