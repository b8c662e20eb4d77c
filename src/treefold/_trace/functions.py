"""Watch the torch functions that traced code calls, for what their ATen operators do not show."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treefold._ir.containers import leaves
from treefold._ir.reason import Cause
from treefold._state.own_graph import OwnGraph
from treefold._torch.calls import Args, Func, Kwargs, tensors_among
from treefold._torch.facts import facts, name_of
from treefold._torch.frames import users_line
from treefold._torch.indexing import index_in_trace
from treefold._torch.internals import GET_DATA, is_transformed, without_dispatch_modes
from treefold._torch.interrupts import raise_held_interrupt
from treefold._torch.numbers import as_number
from treefold._torch.symbols import SYMBOLIC, hint, pinned
from treefold._trace.gradients import Leaves
from treefold._trace.graph import Graph, Tracer, Untraceable, sample_of

_TRIANGLES = {torch.triu_indices: torch.triu, torch.tril_indices: torch.tril}
_SCALING = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


class AutogradBarrier(TorchFunctionMode):
    """A mode that stops a plain run before it adds a gradient or a hook to a real weight.

    With an `own` graph, the code may work on that.
    """

    def __init__(self, own: OwnGraph | None) -> None:
        self._own = own

    def __torch_function__(
        self, func: Func, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        raise_held_interrupt()
        own, kwargs = self._own, kwargs or {}
        if facts(func).works_on_graph and not (own and own.admits(func, args, kwargs)):
            raise Untraceable("works on autograd's graph", Cause.EFFECT, users_line())
        result = func(*args, **kwargs)
        if own:
            own.note(result, tensors_among((args, kwargs)))
            own.is_used |= bool(kwargs.get("requires_grad"))
        return result


class FunctionRules(TorchFunctionMode):
    """A mode that traces or refuses the torch calls which do more than their operators show."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.gradients = graph, Leaves(graph)

    def __torch_function__(
        self, func: Func, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        raise_held_interrupt()
        graph, kwargs = self._graph, kwargs or {}
        name, known = name_of(func).removeprefix("."), facts(func)
        is_tracer = bool(args) and type(args[0]) is Tracer
        if known.reads:
            return _read(graph, name, *args, **kwargs)
        if known.works_on_graph and is_transformed(args):
            return func(*args, **kwargs)
        if known.works_on_graph or kwargs.get("requires_grad"):
            if not graph.differentiates:
                graph.refuse("works on autograd's graph", Cause.EFFECT)
            if known.works_on_graph:
                return self.gradients.call(func, args, kwargs)
            made = self.__torch_function__(func, types, args, kwargs | {"requires_grad": False})
            return self.gradients.make_leaf(graph.current(made).clone())
        if known.asks_autograd and self.gradients.is_leaf(args[0]):
            return self.gradients.answer(func, args[0])
        if is_tracer and (known.asks_layout or known.asks_autograd or known.exposes_memory):
            graph.refuse(f"asks for a tensor's {name}")
        if func == GET_DATA:
            return args[0].detach()
        if is_tracer and known.may_copy:
            return _view_or_copy(graph, func, *args, **kwargs)
        if is_tracer and name in ("view", "view_as"):
            _guard_view(graph.current(args[0]))
        if func is Tensor.__setitem__ and isinstance(args[2], SYMBOLIC):  # torch would pin it
            args = *args[:2], _tensor_of(args[2], args[0].dtype, args[0].device)
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            return index_in_trace(func, *args)
        if known.pools and (whole := _pooled_whole(name, *args, **kwargs)) is not None:
            return whole
        if func is Tensor.__rsub__ and isinstance(args[1], SYMBOLIC):
            return torch.sub(args[1], args[0])  # whose overloads all take `alpha` as a keyword
        if (scaled := _with_factor_applied(name, args, kwargs)) is not None:
            return func(*scaled)
        if func in _TRIANGLES and _holds(args, SYMBOLIC):
            return _triangle_indices(_TRIANGLES[func], *args, **kwargs)
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor):
            place = int(func is Tensor.new_tensor)
            data = kwargs.pop("data") if "data" in kwargs else args[place]
            args = (*args[:place], data, *args[place + 1 :])
            if not isinstance(data, Tensor) and _holds(data, (Tensor, *SYMBOLIC)):
                with without_dispatch_modes():
                    like: Any = func(*sample_of(args), **kwargs)
                joined: Any = _tensor_of(data, like.dtype, like.device)
                if not (like.is_cpu or like.is_floating_point() or _holds(data, (Tensor,))):
                    self._graph.from_numbers[joined.place] = leaves(data)
                return joined
        return as_number(func(*args, **kwargs))


def _read(graph: Graph, name: str, x: Tensor, *others: Any, **options: Any) -> object:
    """Trace a call that gives Python the number in a tensor, or the outcome of a comparison."""
    if name in ("equal", "allclose") and x.dtype == others[0].dtype:
        if name == "equal" and x.shape != others[0].shape:
            return False
        each = torch.eq if name == "equal" else torch.isclose
        return _read(graph, "item", each(x, *others, **options).all())
    if name == "__bool__":
        return _read(graph, "item", x != 0)
    if name not in ("item", "__int__", "__float__", "__index__") and (name != "tolist" or x.dim()):
        graph.refuse("reads a value", Cause.READ)
    number: Any = as_number(graph.read(x))
    if name in ("item", "tolist"):
        return number != 0 if x.dtype is torch.bool else number
    return getattr(pinned(number), name)()  # Python takes only its own numbers from these


def _with_factor_applied(name: str, args: Any, kwargs: Kwargs) -> Args | None:
    """Turn `x.add(y, alpha=t)` and its like into `x.add(y * t)`, as a keyword would be pinned."""
    if name.removesuffix("_") not in _SCALING or len(kwargs) != 1 or len(args) < 2:
        return None
    factor, term = kwargs.get(_SCALING[name.removesuffix("_")]), args[1]
    dtypes = {getattr(x, "dtype", None) for x in args}
    if dtypes not in ({torch.float32}, {torch.float64}) or not _holds(factor, (Tracer, *SYMBOLIC)):
        return None
    factor = factor.detach().to(term.dtype) if isinstance(factor, Tensor) else factor
    return args[0], term * factor, *args[2:]


def _view_or_copy(graph: Graph, func: Func, x: Tracer, *args: object, **kwargs: object) -> object:
    """Trace a call that copies a tensor only if its strides make that necessary."""
    is_known = graph.is_torch_call or graph.current(x).has_known_strides
    if func.__name__ != "contiguous" or {*args, *kwargs.values()} - {torch.contiguous_format}:
        result = func(x, *args, **kwargs)
    elif not graph.current(x).sample.is_contiguous():
        result = x.clone(memory_format=torch.contiguous_format)
    else:
        result = x if is_known else torch.ops.aten.alias(x)
    if not is_known and result is not x:
        graph.may_alias(graph.current(result), x)
    return result


def _guard_view(x: Tracer) -> None:
    """Pin a transposed tensor's sizes of 1, since a view of it may work only thanks to those."""
    strides = [*x.sample.stride()]
    for size in x.shape if strides != sorted(strides, reverse=True) else ():
        if hint(size) == 1:
            pinned(size)


def _pooled_whole(
    name: str, input: Tensor, kernel_size: object, *others: object, **options: object
) -> object:
    """Trace `max_pool1d(x, x.size(2))` as adaptive pooling, since torch would pin its kernel."""
    axes = int(name[-2])
    kernel = list(kernel_size) if isinstance(kernel_size, list | tuple) else [kernel_size] * axes
    plain = not (others[1:] or any(options.get(x) for x in ("padding", "divisor_override")))
    sizes = list(input.shape[-axes:])
    if not (plain and options.get("dilation", 1) == 1 and _holds(kernel, SYMBOLIC)):
        return None
    if list(map(hint, kernel)) != list(map(hint, sizes)) or kernel != sizes:
        return None
    return getattr(F, f"adaptive_{name}")(input, 1)


def _triangle_indices(
    triangle: Func,
    row: int,
    col: int,
    offset: int = 0,
    dtype: torch.dtype = torch.int64,
    **options: Any,
) -> object:
    """Trace `triu_indices` or `tril_indices`, which take only plain numbers, by a mask."""
    return (
        triangle(torch.ones(row, col, dtype=torch.bool, **options), offset).nonzero().t().to(dtype)
    )


def _holds(x: object, kinds: tuple[type, ...]) -> bool:
    return any(_holds(y, kinds) for y in x) if isinstance(x, list | tuple) else isinstance(x, kinds)


def _tensor_of(x: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(x, list | tuple):
        return torch.stack([_tensor_of(item, dtype, device) for item in x])
    if isinstance(x, Tensor):
        return x.detach().to(device, dtype).reshape(())
    return torch.scalar_tensor(x, dtype=dtype, device=device)
