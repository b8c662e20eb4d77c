"""The nodes of a trace: each is one operator, which runs once for all the calls of a step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treefold._journal import note
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Axis, Shapes
from treefold._state.code import words
from treefold._torch.calls import Args, Func
from treefold._torch.internals import quick_autocast_enabled
from treefold._torch.mode import Autocast, autocasting

SHARED, SIZED, OWN = range(3)
"""What a value depends on: only weights, also sizes, or also a call's own numbers."""

Values = list[Any]
"""By its place, each value of a run: a `Jagged`, or a tensor or number that all calls share."""


class Unsupported(Exception):
    """Raised by a rule that cannot run these calls together. They then run one at a time."""


class RanSingly(NamedTuple):
    """A journal entry: one operator of a step ran one call at a time."""

    why: str


_VIEWS = words("view reshape flatten squeeze unsqueeze permute transpose t expand detach alias")


class Ref(NamedTuple):
    """A value's place in the list of a run's values."""

    place: int


class Refs(list[object]):
    """A list that holds `Ref`s."""


@dataclass(eq=False, slots=True)
class Node:
    """One operator in a trace. Its arguments and results are places among the trace's values."""

    name: str
    line: str
    """The line of the user's code that called the operator."""
    op: Func
    """Runs one call, on plain tensors and numbers."""
    run: Func
    """Runs all calls. It takes `op`, the results' `Shapes` and the arguments; gives `Jagged`s."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[int]
    shapes: int | list[int]
    """Places in the trace's `shapes`: one for all the results, or one for each."""
    depends: int
    grad: bool
    autocast: Autocast
    """Only for an operator that casts inside itself. All other casts are nodes of their own."""
    frees: Sequence[int] = ()
    may_raise: bool = False
    """Whether some values make it fail, so that it must run even if nothing reads its results."""
    is_random: bool = False
    work: int = 0
    """About how many multiplications it takes in the sample, or else how many numbers it makes."""
    size: int = 0
    """How many numbers it makes in the sample."""
    dtypes: Sequence[torch.dtype] = ()
    operators: int = 1
    """How many small operators take as long to call as it does in the sample."""

    @property
    def fills_memory(self) -> bool:
        """Whether it writes new numbers for each call, with no weight for a batch to share."""
        return self.depends != SHARED and self.work <= self.size and self.name not in _VIEWS

    @property
    def result_shapes(self) -> list[int]:
        """The place of each result's shape."""
        return [self.shapes] * len(self.results) if isinstance(self.shapes, int) else self.shapes


def operators_in(name: str, results: Sequence[Tensor]) -> int:
    """Estimate a node's `operators`. A recurrent layer runs some for each step of its sequence.

    >>> [operators_in("gru", [torch.zeros(steps, 1, 8)]) for steps in (1, 20)]
    [25, 100]
    """
    if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        return min(15 + 10 * len(results[0]), 100)
    return 5 if name == "convolution" else 1


def run_on_calls(shapes: list[Shapes], nodes: Sequence[Node], values: Values, count: int) -> None:
    if quick_autocast_enabled():  # the casts that it made are among the nodes
        with autocasting(()):
            return run_on_calls(shapes, nodes, values, count)
    before = grad = torch.is_grad_enabled()
    try:
        for node in nodes:
            if node.grad is not grad:
                torch.set_grad_enabled(grad := node.grad)
            if node.autocast:
                with autocasting(node.autocast, cache=False):
                    results = _run(node, bound(node.args, values), shapes, count)
            else:
                results = _run(node, bound(node.args, values), shapes, count)
            if before and not grad:  # a rule may hand back its argument
                results = _detached(results)
            if isinstance(results, tuple | list):
                for place, x in zip(node.results, results, strict=True):
                    values[place] = x
            else:
                values[node.results[0]] = results
            del results
            for place in node.frees:
                values[place] = None
    except (RuntimeError, IndexError) as error:
        error.add_note(f"  in:        {node.name} at {node.line}")
        raise
    finally:
        torch.set_grad_enabled(before)


def _detached(x: Tensor | Jagged | Sequence[Tensor | Jagged]) -> object:
    """Detach a node's result from autograd, or each result if it has several."""
    return x.detach() if isinstance(x, Tensor | Jagged) else list(map(_detached, x))


def per_call(x: Tensor | Jagged, count: int) -> Jagged:
    """Return a `Jagged` as it is, or repeat a shared tensor for each call."""
    if isinstance(x, Jagged):
        return x
    return Jagged.stacked(x.expand(count, *x.shape) if count > 1 else x.unsqueeze(0))


def places_in(items: Args) -> Iterator[int]:
    for x in items:
        yield from places_in(x) if type(x) is Refs else x if type(x) is Ref else ()


def inputs_of(nodes: Sequence[Node], numbers: Iterable[int]) -> list[int]:
    """List the values that some nodes read and have not made, apart from these numbers."""
    found, made = dict[int, None](), set(numbers)
    for node in nodes:
        found |= {x: None for x in places_in(node.args) if x not in made}
        made.update(node.results)
    return list(found)


def bound(items: Args, values: list[object]) -> list[Any]:
    return [
        values[x[0]] if type(x) is Ref else bound(x, values) if type(x) is Refs else x
        for x in items
    ]


def _varies(x: object) -> bool:
    return type(x) in (Jagged, Axis) or (type(x) is list and any(map(_varies, x)))


def _run(node: Node, args: Args, shapes: list[Shapes], count: int) -> Any:
    if count == 1 or node.depends == SHARED or (node.depends == SIZED and not _varies(args)):
        return node.op(*args, **node.kwargs)
    own = node.shapes
    out = shapes[own] if isinstance(own, int) else [shapes[place] for place in own]
    try:
        return node.run(node.op, out, *args, **node.kwargs)
    except Unsupported as reason:
        note(RanSingly(f"{node.name} at {node.line} {reason}"))
    return one_by_one(node.op, count, *args, **node.kwargs)


def one_by_one(op: Callable[..., Any], count: int, *args: object, **kwargs: object) -> Any:
    """Run each call by itself, and join the results."""
    results: list[Any] = [op(*own, **kwargs) for own in of_each_call(list(args), count)]
    if isinstance(results[0], Tensor):
        return Jagged.of(results)
    return list(map(Jagged.of, zip(*results, strict=True)))


def of_each_call(
    x: object, count: int, split: Callable[[Jagged], Sequence[Tensor]] = Jagged.unbind
) -> Sequence[Any]:
    """Split an argument into the value that each call has."""
    if type(x) is Jagged:
        return split(x)
    if type(x) is Axis:
        return list(x.values.tolist())
    if type(x) is list and x:
        return list(map(list, zip(*[of_each_call(item, count, split) for item in x], strict=True)))
    return [x] * count
