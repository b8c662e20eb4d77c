"""Let graph tensors take torch's functions, each as one operation."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from treefold.graph._core.build import builds
from treefold.graph._core.convert import convert, without_gradient
from treefold.graph._core.dims import common
from treefold.graph._core.dtypes import as_dtype
from treefold.graph._core.nest import flatten, pack
from treefold.graph._core.tensor import OPERATORS, Operand, Operation, Tensor
from treefold.graph._runtime.devices import placed
from treefold.graph._state.foreign import borrow

_TRIAL_SIZES = 2, 3


@builds
def call_torch(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The result's shape comes from trying the function with two sizes for unknown ones."""
    given = [borrow(x) if isinstance(x, nn.Parameter) else x for x in flatten((args, kwargs))]
    given = [convert(x) if isinstance(x, Operand) else without_gradient(x) for x in given]
    form = pack((args, kwargs), [None] * len(given))
    module = _calling_module() if "training" in kwargs else None

    def call(*leaves: Any) -> Any:
        args, kwargs = pack(form, leaves)
        return function(*args, **kwargs | ({"training": module.training} if module else {}))

    with torch.random.fork_rng([]), torch.no_grad():
        trials = [placed(call, None)(*[_filler(x, size) for x in given]) for size in _TRIAL_SIZES]
    results = []
    for found in zip(*map(flatten, trials), strict=True):
        if not isinstance(found[0], torch.Tensor):
            raise TypeError(f"{function.__name__} gives no tensor, so it cannot be in a graph")
        results.append((as_dtype(found[0].dtype), common(*[tuple(x.shape) for x in found])))
    operation = Operation(
        function.__name__, None, lambda *x: flatten(call(*x)), given, results, many=True
    )
    return pack(trials[0], operation.outputs)


def _filler(x: Any, size: int) -> Any:
    if not isinstance(x, Tensor):
        return x.clone() if isinstance(x, torch.Tensor) else x
    if x._dims is None:
        raise ValueError(f"a torch function needs the rank of {x!r}; set_shape can give it")
    shape = [size if n is None else n for n in x._dims]
    return torch.full(shape, x.dtype.is_floating, dtype=x.dtype._torch)


def _calling_module() -> nn.Module | None:
    """The module whose flag a call such as dropout follows, since a graph outlives `eval()`."""
    frame: Any = sys._getframe()
    while frame and not frame.f_globals["__name__"].startswith("torch.nn.modules"):
        frame = frame.f_back
    found = frame and frame.f_locals.get("self")
    return found if isinstance(found, nn.Module) and frame.f_code.co_name == "forward" else None


OPERATORS.update(torch=call_torch, borrow=borrow)
