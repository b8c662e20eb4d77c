"""Branches and loops. Their functions are called once, at build.

Each result has its own needs, so what serves only a result that nobody asks for does not run.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from treefold.graph._core.build import builds, control_dependencies, make, name_scope, same
from treefold.graph._core.convert import constant, convert, integer, operand
from treefold.graph._core.dims import Dims, common, compatible, merge, show, with_rank
from treefold.graph._core.dtypes import OPAQUE, DType, boolean
from treefold.graph._core.graph import Region, get_default_graph
from treefold.graph._core.nest import flatten, pack, require_same, same_kind
from treefold.graph._core.shapes import as_dims
from treefold.graph._core.tensor import Operation, Plain, Tensor, require_visible
from treefold.graph._ops.elementwise import stop_gradient
from treefold.graph._ops.tensor_array import TensorArray

if TYPE_CHECKING:
    from treefold.graph._runtime.code import Code


def require_callable(**functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name} must be a function that builds it, not {function!r:.80}")


def _predicate(value: Any) -> Tensor:
    x = operand(value, [boolean])
    if x._is_number:
        return x
    return make("Predicate", same, [x], boolean, lambda dims: with_rank(dims, 0), check=True)


def _carried(x: Any, dtype: DType | None = None) -> Tensor:
    """The tensor that takes a result across the edge of a region."""
    if isinstance(x, Operation):
        with control_dependencies([x]):
            return constant(True, name="done")
    tensor = (
        x._flow if isinstance(x, TensorArray) else convert(x, None if dtype is OPAQUE else dtype)
    )
    require_visible(tensor)
    return tensor


def _restored(like: Any, tensors: Iterable[Tensor]) -> Any:
    pairs = zip(flatten(like), tensors, strict=True)
    return pack(like, [x._with_flow(y) if isinstance(x, TensorArray) else y for x, y in pairs])


class _Cond(Operation):
    def __init__(
        self, name: str, pred: Tensor, branches: Sequence[tuple[Region, list[Tensor]]]
    ) -> None:
        self._branches = branches
        pairs = zip(branches[0][1], branches[1][1], strict=True)
        results = [(a.dtype, common(a._dims, b._dims)) for a, b in pairs]
        super().__init__("Cond", name, arguments=[pred], results=results)

    def _needs(self, output: Tensor | None) -> list[Tensor]:
        return self.inputs if output is None else self._sources(output)

    def _sources(self, output: Tensor) -> list[Tensor]:
        return [results[output._index] for _, results in self._branches]

    def _emit(self, code: "Code") -> None:
        outputs, calls = [x for x in self.outputs if x in code.needed.tensors], []
        for region, results in self._branches:
            with code.function() as branch:
                code.region(region)
                code.line(f"return [{', '.join(code.like(results[x._index], x) for x in outputs)}]")
            calls.append(branch.call)
        code.assign(outputs, f"{calls[0]} if {code.held(self.inputs[0])} else {calls[1]}")


@builds
def cond(
    pred: Any,
    true_fn: Callable[[], Any] | None = None,
    false_fn: Callable[[], Any] | None = None,
    strict: bool = False,
    name: str | None = None,
    fn1: Callable[[], Any] | None = None,
    fn2: Callable[[], Any] | None = None,
) -> Any:
    """Choose between the results of two functions.

    Both are called once, at build. Of what they build, only the taken branch's part runs.

    Args:
        pred: A scalar `bool` tensor.
        true_fn: Takes nothing and builds the result for a true `pred`.
        false_fn: Builds the other result, with the same nesting and dtypes.
        strict: Unless true, a list or tuple of one item is unwrapped.
        fn1: An older name for `true_fn`.
        fn2: An older name for `false_fn`.

    Returns:
        The taken branch's tensors, in the nesting that it returned.

    Raises:
        TypeError: If `pred` is a Python bool, a branch is no function, or the nestings differ.
        ValueError: If a branch returns `None`, or the branches differ in dtype.

    Examples:
        >>> x = tf.constant(3)
        >>> tf.cond(x > 0, lambda: x * 2, lambda: -x).eval().tolist()
        6
    """
    if (true_fn is not None and fn1 is not None) or (false_fn is not None and fn2 is not None):
        raise TypeError("fn1 and fn2 are older names for true_fn and false_fn; give only one")
    functions: dict[str, Any] = {
        "true_fn": fn1 if true_fn is None else true_fn,
        "false_fn": fn2 if false_fn is None else false_fn,
    }
    require_callable(**functions)
    if isinstance(pred, bool):
        raise TypeError("pred must be a tensor; for a Python bool, use `if`")
    graph, results, branches = get_default_graph(), [], []
    with name_scope(name, "cond") as scope:
        pred = _predicate(pred)
        for role, function in functions.items():
            with graph._at(region=(region := Region(graph._place.region))):
                if (result := function()) is None:
                    raise ValueError(f"{role} must return something")
                lone = not strict and isinstance(result, list | tuple) and len(result) == 1
                results.append(result[0] if lone else result)
                branches.append((region, list(map(_carried, flatten(results[-1])))))
        require_same(results[0], results[1], "the branches", TypeError)
        for a, b in zip(branches[0][1], branches[1][1], strict=True):
            if a.dtype is not b.dtype:
                raise ValueError(f"the branches differ in dtype: {a!r} and {b!r}")
        pairs = zip(flatten(results[0]), flatten(results[1]), strict=True)
        like = pack(results[0], [a._or(b) if isinstance(a, TensorArray) else a for a, b in pairs])
        return _restored(like, _Cond(f"{scope}Merge/", pred, branches).outputs)


class _Iteration(Operation):
    """The start of an iteration, whose outputs are the loop variables."""

    def __init__(self, initial: list[Tensor], shapes: list[Dims]) -> None:
        results = [(x.dtype, dims) for x, dims in zip(initial, shapes, strict=True)]
        super().__init__("Iteration", None, arguments=initial, results=results)
        self.shapes = shapes
        self.following: list[Tensor] = []

    def _needs(self, output: Tensor | None) -> list[Tensor]:
        return [] if output is None else self._sources(output)

    def _sources(self, output: Tensor) -> list[Tensor]:
        # A gradient that is built inside the loop stays within one iteration.
        return [x[output._index] for x in (self.inputs, self.following) if self.following]

    def _emit(self, code: "Code") -> None:
        for x in self.outputs:
            if x in code.needed.tensors:
                code.prepare(x)


class _Test(Operation):
    def _emit(self, code: "Code") -> None:
        code.line(f"if not {code.held(self.inputs[0])}: break")


class _Loop(Operation):
    def __init__(self, name: str, iteration: _Iteration, test: _Test, limit: Any) -> None:
        self._iteration, self._test = iteration, test
        results = zip([x.dtype for x in iteration.outputs], iteration.shapes, strict=True)
        super().__init__("Loop", name, arguments=[limit], results=results)

    def _needs(self, output: Tensor | None) -> Sequence[Tensor | Operation]:
        return [self._test, *self.inputs] if output is None else self._sources(output)

    def _sources(self, output: Tensor) -> list[Tensor]:
        return [self._iteration.outputs[output._index]]

    def _emit(self, code: "Code") -> None:
        iteration, (limit,) = self._iteration, self._arguments
        variables = [x for x in iteration.outputs if x in code.needed.tensors]

        def take(values: list[Tensor]) -> None:
            code.set(variables, f"[{', '.join(code.like(values[x._index], x) for x in variables)}]")

        with code.function() as loop:
            take(iteration.inputs)
            code.line(
                "while True:" if limit is None else f"for _ in range({code.argument(limit)}):"
            )
            with code.indented():
                code.region(iteration._region)
                take(iteration.following)
            code.line(f"return [{', '.join(map(code.held, variables))}]")
        code.assign([self.outputs[x._index] for x in variables], loop.call)


@builds
def while_loop(
    cond: Callable[..., Any],
    body: Callable[..., Any],
    loop_vars: Sequence[Any],
    shape_invariants: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
    maximum_iterations: Any = None,
    return_same_structure: bool = False,
) -> Any:
    """Replace `loop_vars` by `body(*loop_vars)` while `cond(*loop_vars)` holds.

    Both functions are called once, at build.

    Args:
        cond: Builds a scalar `bool` from the loop variables.
        body: Builds their next values, with the same nesting and dtypes.
        loop_vars: A list or tuple of first values: tensors, `TensorArray`s or nestings of them.
        shape_invariants: A looser shape for each variable. Without it, each keeps its static shape.
        parallel_iterations: Ignored.
        back_prop: If false, no gradient passes through the results.
        swap_memory: Ignored.
        maximum_iterations: The most iterations to run.
        return_same_structure: Unless true, a lone variable comes back bare.

    Returns:
        The last values of the loop variables.

    Raises:
        TypeError: If `cond` or `body` is no function, or `loop_vars` is no list or tuple.
        ValueError: If `loop_vars` is empty, or the body changes a variable's dtype or shape.

    Examples:
        >>> i, x = tf.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * 2), (0, 1))
        >>> x.eval().tolist()
        8
    """
    require_callable(cond=cond, body=body)
    if not isinstance(loop_vars, list | tuple):
        raise TypeError(f"loop_vars must be a list or tuple, not {loop_vars!r:.80}")
    if not flatten(loop_vars):
        raise ValueError("loop_vars must not be empty")
    graph = get_default_graph()
    with name_scope(name, "while") as scope:
        initial = list(map(_carried, flatten(loop_vars)))
        limit = None if maximum_iterations is None else integer(maximum_iterations)
        with graph._at(region=(region := Region(graph._place.region, is_loop=True))):
            iteration = _Iteration(initial, _invariants(loop_vars, initial, shape_invariants))
            region.variables = iteration.outputs
            variables = _restored(loop_vars, iteration.outputs)
            test = _Test("LoopCond", None, arguments=[Plain(_predicate(cond(*variables)))])
            results = _like_loop_vars(body(*variables), loop_vars)
            iteration.following = list(
                map(_following, flatten(results), iteration.outputs, iteration.shapes)
            )
        outputs = _Loop(f"{scope}Exit/", iteration, test, limit).outputs
        results = _restored(results, outputs if back_prop else map(stop_gradient, outputs))
    return results[0] if len(outputs) == 1 and not return_same_structure else results


def _like_loop_vars(results: Any, loop_vars: Sequence[Any]) -> Any:
    listed = isinstance(results, list | tuple)
    results = [results] if not listed or (len(loop_vars) == 1 != len(results)) else list(results)
    require_same(list(loop_vars), results, "loop_vars and the body's result")
    return same_kind(loop_vars, results)


def _invariants(loop_vars: Sequence[Any], initial: list[Tensor], given: Any) -> list[Dims]:
    if given is None:
        return [x._dims for x in initial]
    shapes = flatten(given if isinstance(given, list | tuple) else [given], loop_vars)
    invariants = [
        None if x.dtype is OPAQUE else as_dims(shape)
        for x, shape in zip(initial, shapes, strict=True)
    ]
    for x, dims in zip(initial, invariants, strict=True):
        if not compatible(x._dims, dims):
            raise ValueError(f"{x!r} does not fit its shape invariant {show(dims)}")
    return invariants


def _following(result: Any, variable: Tensor, dims: Dims) -> Tensor:
    """A loop variable's next value. If less is known of its shape, the run checks it."""
    x = _carried(result, variable.dtype)
    if x.dtype is not variable.dtype or not compatible(x._dims, dims):
        raise ValueError(
            f"the body returns {x!r} for a loop variable of shape {show(dims)} and dtype "
            f"{variable.dtype.name}. If the shape is meant to change, give shape_invariants."
        )
    if merge(x._dims, dims) == x._dims:
        return x
    return make("Invariant", same, [x], x.dtype, lambda found: merge(found, dims), check=True)
