"""The functions of batch tensors behind blocks, and what one call of them reveals.

A callable that uses only torch gets real tensors at every step. One that touches `treefold.graph`
is traced once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import treefold.graph as tf
from treefold._blocks.inference import IOBase
from treefold._blocks.types import ResultType, TensorType, TupleType
from treefold._device.transfers import HOST
from treefold._eager.recorder import apart
from treefold._ir.containers import leaves, map_leaves
from treefold._model.base import MAX_CALLS
from treefold._model.model import Autobatch
from treefold._model.ways import run_batch
from treefold._ops.context import INSIDE_OPERATION, switched
from treefold._ops.namespace import Namespace, variables_of
from treefold._state.dry_run import dry_run
from treefold._torch.internals import versions
from treefold._torch.mode import TRAINING
from treefold.graph._core.dims import show
from treefold.graph._core.graph import TouchedGraph, out_of_bounds
from treefold.graph._core.nest import flatten
from treefold.graph._state.foreign import Traced

_TRIAL_ROWS = 2, 3


@dataclass(eq=False)
class BatchFunction:
    """A function from the tensors of its input type to those of its output type."""

    compute: Callable[..., Sequence[Tensor]] | Traced
    output_type: ResultType
    modules: list[nn.Module] = field(default_factory=list)
    parameters: list[nn.Parameter] = field(default_factory=list)
    is_source: bool = False
    """Whether it only looks a value up, and so adds no level."""

    @property
    def device(self) -> torch.device | None:
        """That of its first weight."""
        weights = chain(*(x.parameters() for x in self.modules), self.parameters)
        return next((x.device for x in weights), None)


class RowByRow(Autobatch):
    """A function of batch tensors, from one that is marked with `traced`."""

    def __init__(self, function: Any) -> None:
        super().__init__(function, True, False, None, None, MAX_CALLS, None)
        self.__name__ = function._target.label or getattr(function, "__name__", "traced")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        def example(row: tuple[Tensor, ...]) -> Any:
            remaining = iter(row)
            return map_leaves(lambda _: next(remaining), args)

        return run_batch(self, list(map(example, zip(*leaves(args), strict=True))), kwargs)


def try_function(
    function: Callable[..., Any], input_type: ResultType, declared: ResultType | None
) -> BatchFunction:
    """A `declared` output type is trusted, so the function need not accept filler."""
    spy = _Spy()
    own = [function] if isinstance(function, nn.Module) else []
    with apart(), switched(recorder=INSIDE_OPERATION), TRAINING.entered():
        with dry_run(_device_of(function), own) as seen:
            try:
                with out_of_bounds(), spy:
                    found = _try(function, input_type, declared)
            except TouchedGraph:
                found = None
            except (AttributeError, TypeError, ValueError, RuntimeError) as error:
                found = _trace_instead(function, input_type, declared, error)
        modules = [*seen.modules.values(), *(found.modules if found else ())]
        if found is None:
            with dry_run(_device_of(function), own) as seen:
                found = _trace(function, input_type, declared)
            modules += seen.modules.values()
    inner = {id(child) for module in modules for child in module.children()}
    found.modules = list({id(x): x for x in modules if id(x) not in inner}.values())
    found.parameters += spy.parameters.values()
    closes_over_weights = found.parameters and isinstance(function, FunctionType)
    if closes_over_weights and not isinstance(found.compute, Traced):
        found.compute = _Tied(found.compute, function.__name__)
    return found


def named_by(function: Callable[..., Any]) -> tuple[list[nn.Module], list[nn.Parameter]]:
    """The weights that a function's code names, for when it cannot be run to find them."""
    if not isinstance(function, FunctionType):
        return [function] if isinstance(function, nn.Module) else [], []
    found = [
        x for name, x in variables_of(function) if name != "self" and not isinstance(x, IOBase)
    ]
    parameters = [x for x in found if isinstance(x, nn.Parameter)]
    return [x for x in found if isinstance(x, nn.Module)], parameters


def spread(function: Callable[..., Any], input_type: ResultType, tensors: Sequence[Any]) -> Any:
    """Call a function with a tuple's items as its arguments."""
    value = input_type.unflatten(tensors, None)
    return function(*value) if isinstance(input_type, TupleType) else function(value)


def _apply(
    function: Callable[..., Any], input_type: ResultType, copy: bool, *tensors: Tensor
) -> list[Tensor]:
    return flatten(spread(function, input_type, [x.clone() for x in tensors] if copy else tensors))


def _try(
    function: Callable[..., Any], input_type: ResultType, declared: ResultType | None
) -> BatchFunction:
    """Filler integers are 0, which suits indices, or failing that 1, which suits divisors."""
    for integer in (0, 1):
        try:
            trials = [_fillers(function, input_type, rows, integer) for rows in _TRIAL_ROWS]
            before = versions(trials[0])
            results = [spread(function, input_type, tensors) for tensors in trials]
            break
        except Exception as error:
            if _wants_graph(error):
                raise
            if integer and not declared:
                error.add_note(
                    "This was a trial on filler values, to find the Function's output type. "
                    "If it cannot take them, give infer_output_type=False and use set_output_type."
                )
                raise
    else:
        assert declared is not None
        return BatchFunction(
            partial(_apply, function, input_type, True), declared, *named_by(function)
        )
    compute = partial(_apply, function, input_type, versions(trials[0]) != before)
    return BatchFunction(compute, declared or _type_of(results, _torch_shape))


def _device_of(function: Any) -> torch.device:
    """That of its first weight."""
    devices = Namespace(function).devices() + [x.device for x in named_by(function)[1]]
    return devices[0] if devices else HOST


def _fillers(function: Any, input_type: ResultType, rows: int, integer: int) -> list[Tensor]:
    fillers, device, generator = [], _device_of(function), torch.Generator().manual_seed(rows)
    for found in input_type.terminal_types():
        assert isinstance(found, TensorType)
        x = torch.full((rows, *found.shape), integer, dtype=getattr(torch, found.dtype))
        if x.is_floating_point():
            x = x.uniform_(0.25, 0.75, generator=generator).requires_grad_().clone()
        fillers.append(x.to(device))
    return fillers


def _wants_graph(error: Exception) -> bool:
    """Graph tensors have other methods, and take NumPy and list operands and negative steps."""
    return isinstance(error, AttributeError | TypeError) or any(
        sign in str(error) for sign in ("numpy", "step must be greater")
    )


def _trace_instead(
    function: Callable[..., Any],
    input_type: ResultType,
    declared: ResultType | None,
    error: Exception,
) -> BatchFunction:
    if _wants_graph(error):
        try:
            return _trace(function, input_type, declared)
        except (AttributeError, TypeError):
            pass
    raise error


def _trace(
    function: Callable[..., Any], input_type: ResultType, declared: ResultType | None
) -> BatchFunction:
    terminals: list[Any] = list(input_type.terminal_types())
    arguments = [(tf.as_dtype(x.dtype), (None, *x.shape)) for x in terminals]
    traced = Traced(lambda xs: _no_none(spread(function, input_type, xs)), arguments)
    return BatchFunction(traced, declared or _type_of([traced.result], _graph_shape))


def _no_none(result: Any) -> Any:
    if odd := [x for x in flatten(result) if not hasattr(x, "dtype")]:
        raise _no_tensor(odd[0])
    return result


def _no_tensor(x: Any) -> TypeError:
    return TypeError(f"a Function must return tensors, alone or in tuples or lists, not {x!r:.60}")


def _type_of(results: Sequence[Any], shape_of: Callable[..., Any]) -> ResultType:
    """That of a function's results, in each of its trials."""
    if isinstance(results[0], list | tuple):
        return TupleType([_type_of(items, shape_of) for items in zip(*results, strict=True)])
    if not isinstance(results[0], Tensor | tf.Tensor):
        raise _no_tensor(results[0])
    dims = shape_of(*results)
    if not dims or dims[0] is not None or None in dims[1:]:
        raise TypeError(
            "a Function must keep the batch axis and give fixed sizes after it, "
            f"but its result has shape {show(dims)}"
        )
    return TensorType(dims[1:], results[0].dtype)


def _graph_shape(x: tf.Tensor) -> Any:
    return x._dims


def _torch_shape(*trials: Tensor) -> Any:
    columns = list(zip(*[x.shape for x in trials], strict=False))
    if columns and columns[0] != _TRIAL_ROWS:
        return tuple(trials[0].shape)
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in columns)


@dataclass
class _Tied:
    """Stays with the weights that it closes over, since `deepcopy` copies no function."""

    compute: Callable[..., Sequence[Tensor]] | None
    name: str

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        if self.compute is None:
            raise RuntimeError(
                f"this model is a deepcopy, but its Function {self.name} would use the original's "
                "weights. Give Function a module, or load the state_dict into a new model."
            )
        return self.compute(*tensors)

    def __deepcopy__(self, _: object) -> "_Tied":
        return _Tied(None, self.name)


class _Spy(TorchFunctionMode):
    """Finds the parameters that a function closes over."""

    def __init__(self) -> None:
        super().__init__()
        self.parameters: dict[int, nn.Parameter] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in leaves((args, kwargs)):
            if isinstance(x, nn.Parameter):
                self.parameters[id(x)] = x
        return func(*args, **kwargs or {})
