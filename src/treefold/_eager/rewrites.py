"""Torch calls that are recorded as other calls, which batch where they would not.

Each function here takes the recorder and the call, and gives its result or `NotImplemented`.
"""

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from treefold._device.staged import Staged
from treefold._eager.deferred import deferred, make_deferred_calls
from treefold._eager.torch_recorder import TorchFunction, TorchRecorder
from treefold._ir.outcome import NeedsLoop
from treefold._ir.rows import RowType
from treefold._ops.builtin import STACK, UNBIND
from treefold._ops.context import context
from treefold._record.pending import Pending
from treefold._record.placement import MOVES, destination
from treefold._torch.branching import calling_frame, only_branches
from treefold._torch.host import HOST
from treefold._torch.internals import without_function_modes
from treefold._torch.mode import current_mode

_PLACES = {"device", "non_blocking"}
_FEW = 4  # a longer list is taken to have one member for each of an example's own steps


class NeedsValues(Exception):
    """The call can be recorded only once a value is read, and the example cannot pause here."""


def _read(recorder: TorchRecorder, x: Any) -> Any:
    """A tensor's numbers."""
    if not isinstance(x, Pending):
        if type(x) is not Staged:
            return x
        with without_function_modes():
            return x.clone()
    reader = recorder.reader
    if reader.should_put_off([x], numbers=True):
        raise NeedsValues
    return reader.read(x)


def _true_places(recorder: TorchRecorder, mask: Tensor) -> Sequence[Tensor]:
    """A mask often serves several calls, which then share its indices."""
    if type(mask) is not Pending:
        return _read(recorder, mask).nonzero(as_tuple=True)  # type: ignore[no-any-return]
    reader, builder = recorder.reader, recorder.builder
    if (found := reader.true_places.get(reader.own(mask).value)) is None:
        places = _read(recorder, mask).numpy().nonzero()
        type_ = RowType(places[0].shape, torch.int64, mask.row_type.device)
        found = [builder.pending(type_, builder.constants.add_fresh(type_, x)) for x in places]
        reader.true_places[mask.value] = found
    return found


def _is_own(recorder: TorchRecorder, x: Any) -> bool:
    return type(x) is Pending and x.example is recorder.builder.example


def _joined(
    recorder: TorchRecorder,
    func: TorchFunction,
    members: Any = (),
    dim: Any = 0,
    *others: Any,
    **options: Any,
) -> Any:
    """`stack` or `cat` of many tensors, as one call for any number of them."""
    if others or options or type(dim) is not int or len(members) <= _FEW:
        return NotImplemented
    if not all(_is_own(recorder, x) and x.row_type is members[0].row_type for x in members):
        return NotImplemented
    if not -(rank := members[0].dim() + (func is torch.stack)) <= dim < rank:
        return NotImplemented
    whole, dim = (
        recorder.groups.stacked(STACK, members[0].row_type, [x.value for x in members]),
        dim % rank,
    )
    whole = recorder.emit(Tensor.movedim, whole, 0, dim) if dim else whole
    if func is torch.cat:
        whole = recorder.emit(Tensor.flatten, whole, dim, dim + 1)
        recorder.aliases.make_roots([whole.value])
        recorder.aliases.strides.note_contiguous(whole.value)
        return whole
    return (
        recorder.emit(Tensor.clone, whole, memory_format=torch.contiguous_format) if dim else whole
    )


def _unbound(
    recorder: TorchRecorder, func: TorchFunction, x: Any = None, dim: Any = 0, **options: Any
) -> Any:
    usual = _is_own(recorder, x) and type(dim) is int and -x.dim() <= dim < x.dim() and not options
    if not usual or x.shape[dim] <= _FEW:
        return NotImplemented
    group = recorder.groups.rows_of(UNBIND, recorder.emit(Tensor.movedim, x, dim, 0) if dim else x)
    return tuple([recorder.builder.pending(group.member_type, y) for y in group.members])


def _indexed(
    recorder: TorchRecorder, func: TorchFunction, x: Tensor, index: Any, *value: Any
) -> Any:
    """A mask becomes the indices of its true places, and a slice's pending bounds are read."""
    items, dim = index if type(index) is tuple else (index,), 0
    plain: list[Any] = []
    is_changed, has_dots = False, EllipsisType in map(type, items)
    fills = value and not (isinstance(value[0], Tensor) and value[0].dim())  # needs no count
    for item in items:
        if type(item) is slice and Pending in map(
            type, parts := (item.start, item.stop, item.step)
        ):
            item, is_changed = (
                slice(*[y if y is None else int(_read(recorder, y)) for y in parts]),
                True,
            )
        is_mask = isinstance(item, Tensor) and item.dtype is torch.bool and item.dim() and not fills
        if is_mask and not has_dots:
            if item.shape != x.shape[dim : (dim := dim + item.dim())]:
                return NotImplemented  # so that torch raises
            plain, is_changed = [*plain, *_true_places(recorder, item)], True
        else:
            plain.append(item)
            dim += item is not None
    if not is_changed:
        return NotImplemented
    index = tuple(plain) if plain[1:] else plain[0]
    return recorder.torch_calls.call(func, (x, index, *value), {})


def _selected(
    recorder: TorchRecorder, func: TorchFunction, x: Any = None, mask: Any = None, **options: Any
) -> Any:
    if options or x.shape != mask.shape or mask.dtype is not torch.bool or not x.dim():
        return NotImplemented
    return _indexed(recorder, Tensor.__getitem__, x, mask)


def _repeated(
    recorder: TorchRecorder,
    func: TorchFunction,
    x: Any = None,
    repeats: Any = None,
    dim: Any = None,
    **options: Any,
) -> Any:
    if (
        options
        or dim is None
        or not isinstance(repeats, Tensor)
        or repeats.shape != (x.shape[dim],)
    ):
        return NotImplemented
    index = torch.repeat_interleave(_read(recorder, repeats))
    return recorder.torch_calls.dispatch(torch.index_select, (x, dim, index), {})


def _compared(recorder: TorchRecorder, func: TorchFunction, *args: Any, **options: Any) -> Any:
    """These give a `bool`, for which the example could not pause here.

    A caller that only branches on it cannot tell it from a pending value, and pauses there.
    """
    if len(args) < 2 or args[0].shape != args[1].shape or not recorder.reader.should_put_off():
        return NotImplemented
    if not only_branches(calling_frame()):
        return NotImplemented
    each = torch.isclose if func is torch.allclose else torch.eq
    return recorder.emit(Tensor.all, recorder.emit(each, *args, **options))


def _reshaped_in_place(
    recorder: TorchRecorder, func: TorchFunction, x: Any, *args: Any, **options: Any
) -> Any:
    if not _is_own(recorder, x):
        return NotImplemented
    make_deferred_calls(recorder.builder)
    recorder.aliases.require_uncopied(x.value)
    if func is Tensor.resize_:
        shape = torch.empty(*args, device="meta").shape
        flat = recorder.emit(Tensor.flatten, x)
        extra = shape.numel() - x.numel()
        flat = recorder.emit(torch.constant_pad_nd, flat, (0, extra)) if extra > 0 else flat
        new = recorder.emit(
            Tensor.view, recorder.emit(Tensor.narrow, flat, 0, 0, shape.numel()), shape
        )
    else:
        new = recorder.emit(getattr(Tensor, func.__name__[:-1]), x, *args, **options)
    recorder.groups.point_at(x, new)
    x.row_type, x._is_retired = new.row_type, True
    return x


def _new(
    recorder: TorchRecorder, func: TorchFunction, x: Tensor, *args: Any, **options: Any
) -> Any:
    """It needs only the dtype and the device."""
    if any(isinstance(y, Pending) for y in args):
        return NotImplemented
    return torch.empty(0, dtype=x.dtype, device=x.device).new(*args, **options)


def _moved(recorder: TorchRecorder, func: TorchFunction, x: Any, *args: Any, **options: Any) -> Any:
    """A copy to another device. One to the host is put off: often only its numbers are wanted."""
    if not isinstance(x, Pending) or x.example is not recorder.builder.example:
        return NotImplemented
    if func is Tensor.to and not args and options.keys() == {"memory_format"}:
        return _in_format(recorder, func, x, **options)
    with without_function_modes():
        device, dtype = destination(func, x, *args, **options)
    names_host = func is Tensor.cpu or any(type(y) is str for y in (*args, *options.values()))
    if context.is_host_copy and names_host:
        raise RuntimeError("a copy of the model on the host cannot tell this from staying at home")
    if device == x.device:
        by_tensor = any(isinstance(y, Tensor) for y in (*args, *options.values()))
        if by_tensor and len(args) + len(options) == 1:
            return recorder.emit(Tensor.to, x, dtype)
        is_bare = all(type(y) in (str, torch.device) for y in args) and options.keys() <= _PLACES
        return x if is_bare else NotImplemented
    if device != HOST:
        return recorder.groups.copied_to(
            x if dtype == x.dtype else recorder.emit(Tensor.to, x, dtype), device
        )
    source = recorder.builder.pending(x.row_type, recorder.groups.in_one_piece(x))
    source, mode = (
        source if dtype == x.dtype else recorder.emit(Tensor.to, source, dtype),
        current_mode(),
    )

    def copy() -> Pending:
        with mode.entered():
            return recorder.groups.copied_to(source, HOST)

    return deferred(recorder.builder, source.row_type, copy, copy_of=source)


def _from_strides(
    recorder: TorchRecorder, func: TorchFunction, x: Any = None, *args: Any, **options: Any
) -> Any:
    """A question about the layout that a value would have in a loop."""
    if not _is_own(recorder, x):
        return NotImplemented
    return recorder.aliases.strides.ask(x.value, x.row_type, lambda y: func(y, *args, **options))


def _in_format(
    recorder: TorchRecorder, func: TorchFunction, x: Any, *args: Any, **options: Any
) -> Any:
    """A call with `memory_format`, which returns a tensor that has that format as it is."""
    if args or not (options and _is_own(recorder, x)):
        return NotImplemented
    is_same = _from_strides(recorder, lambda y: func(y, **options) is y, x)
    return x if is_same else recorder.emit(Tensor.clone, x, **options)


def _by_memory(
    recorder: TorchRecorder, func: TorchFunction, x: Any = None, *args: Any, **options: Any
) -> Any:
    if not _is_own(recorder, x):
        return NotImplemented
    if recorder.aliases.may_be_view(x.value) or not _from_strides(
        recorder, Tensor.is_contiguous, x
    ):
        raise NeedsLoop(
            f"{func.__name__} cannot be used with a pending value that is a view or is not "
            "contiguous. Use it on a contiguous clone, or use unfold."
        )
    return NotImplemented


def _viewed_as(
    recorder: TorchRecorder, func: TorchFunction, x: Any = None, other: Any = None, **options: Any
) -> Any:
    """`x.view_as(x)` is how `torch.autograd.functional` makes a tensor to differentiate by."""
    if (
        x is not other
        or not _is_own(recorder, x)
        or recorder.weaving
        or not torch.is_grad_enabled()
    ):
        return NotImplemented
    recorder.anchor(view := recorder.emit(Tensor.view, x, x.shape))
    return view


def into_out(
    recorder: TorchRecorder, func: TorchFunction, args: Any, kwargs: dict[str, Any]
) -> Any:
    """A call with `out=`, as the call without it and a copy."""
    options = dict(kwargs)
    out = options.pop("out")
    result = recorder.torch_calls.dispatch(func, args, options)
    pairs = [(out, result)] if isinstance(out, Tensor) else zip(out, result, strict=True)
    for target, new in pairs:
        if target.shape != new.shape and type(target) is Pending:
            make_deferred_calls(recorder.builder)
            recorder.builder.become(target, new.to(target.dtype))
            target._is_retired = True
            continue
        if target.shape != new.shape:  # with new memory, since the old may have a stand-in
            target.data = target.new_empty(new.shape)
        recorder.torch_calls.dispatch(Tensor.copy_, (target, new), {})
    return out


REWRITES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([torch.stack, torch.cat], _joined),
    **dict.fromkeys([torch.unbind, Tensor.unbind], _unbound),
    **dict.fromkeys([Tensor.__getitem__, Tensor.__setitem__], _indexed),
    **dict.fromkeys([torch.masked_select, Tensor.masked_select], _selected),
    **dict.fromkeys([torch.repeat_interleave, Tensor.repeat_interleave], _repeated),
    **dict.fromkeys([torch.allclose, torch.equal], _compared),
    **dict.fromkeys(
        [Tensor.squeeze_, Tensor.unsqueeze_, Tensor.t_, Tensor.resize_], _reshaped_in_place
    ),
    **dict.fromkeys([Tensor.transpose_, Tensor.swapaxes_, Tensor.swapdims_], _reshaped_in_place),
    **dict.fromkeys([torch.as_strided, Tensor.as_strided], _by_memory),
    **dict.fromkeys([torch.as_strided_scatter, Tensor.as_strided_scatter], _by_memory),
    **dict.fromkeys([Tensor.stride, Tensor.is_contiguous, Tensor.dim_order], _from_strides),
    Tensor.storage_offset: _by_memory,
    Tensor.contiguous: _in_format,
    Tensor.new: _new,
    **dict.fromkeys([Tensor.view_as], _viewed_as),
    **dict.fromkeys(MOVES, _moved),
}
RESHAPES = frozenset(x for x, how in REWRITES.items() if how is _reshaped_in_place) - {
    Tensor.resize_
}
ALWAYS_LOOKED_AT = frozenset(
    x for x, how in REWRITES.items() if how in (_unbound, _by_memory, _viewed_as)
)
"""These get no shortcuts, since their types alone do not tell how to record them."""
