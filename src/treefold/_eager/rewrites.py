"""Torch calls that are recorded as other calls, which batch where they would not.

Each rewrite returns the call's result, or `NotImplemented` to have the call recorded as it is.
"""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._device.staged import Staged
from treefold._device.transfers import HOST
from treefold._eager.deferred import deferred, make_deferred_calls
from treefold._eager.gradients import Gradients
from treefold._eager.torch_recorder import TorchRecorder
from treefold._ir.outcome import NeedsLoop
from treefold._ir.rows import RowType
from treefold._ops.context import context
from treefold._record.pending import Pending
from treefold._record.placement import MOVES, destination
from treefold._torch.calls import Args, Func, Kwargs
from treefold._torch.frames import calling_frame, only_branches
from treefold._torch.internals import without_function_modes
from treefold._torch.mode import current_mode

_PLACES = {"device", "non_blocking"}
_FEW = 4  # a longer list is taken to have one member for each of an example's own steps


class NeedsValues(Exception):
    """The call can be recorded only once a value is read, and the example cannot pause here."""


class Rewriter:
    def __init__(self, recorder: TorchRecorder, gradients: Gradients) -> None:
        self._recorder, self._builder, self._reader = recorder, recorder.builder, recorder.reader
        self._aliases, self._groups, self._gradients = recorder.aliases, recorder.groups, gradients

    def rewrite(self, func: Func, args: Args, kwargs: Kwargs) -> object:
        """Record a call of one of `REWRITES` as other calls, or return `NotImplemented`."""
        if func in _OF_OWN_VALUE and not (args and self._is_own(args[0])):
            return NotImplemented
        return REWRITES[func](self, func, *args, **kwargs)

    def into_out(self, func: Func, args: Args, kwargs: Kwargs) -> object:
        """Record a call with `out=` as the call without it, and a copy."""
        options, dispatch = dict(kwargs), self._recorder.torch_calls.dispatch
        out = options.pop("out")
        result = dispatch(func, args, options)
        pairs = [(out, result)] if isinstance(out, Tensor) else zip(out, result, strict=True)
        for target, new in pairs:
            if target.shape != new.shape and type(target) is Pending:
                make_deferred_calls(self._builder)
                self._builder.become(target, new.to(target.dtype))
                target._is_retired = True
                continue
            if target.shape != new.shape:  # with new memory, since the old may have a stand-in
                target.data = target.new_empty(new.shape)
            dispatch(Tensor.copy_, (target, new), {})
        return out

    def _is_own(self, x: object) -> bool:
        return type(x) is Pending and x.example is self._builder.example

    def _read(self, x: Tensor) -> Tensor:
        """Return a tensor's numbers. Raise `NeedsValues` if the example cannot pause for them."""
        if isinstance(x, Pending):
            if self._reader.should_put_off([x], numbers=True):
                raise NeedsValues
            return self._reader.read(x)
        with without_function_modes():
            return x.clone() if type(x) is Staged else x

    def _true_places(self, mask: Tensor) -> Sequence[Tensor]:
        """Return the indices where a mask is true. Calls that use one mask share them."""
        if type(mask) is not Pending:
            return self._read(mask).nonzero(as_tuple=True)
        reader, builder = self._reader, self._builder
        if (found := reader.true_places.get(reader.own(mask)._value)) is None:
            places = self._read(mask).numpy().nonzero()
            type_ = RowType(places[0].shape, torch.int64, mask.row_type.device)
            found = [builder.pending(type_, builder.constants.add_fresh(type_, x)) for x in places]
            reader.true_places[mask._value] = found
        return found

    def _join(self, func: Func, xs: Args = (), dim: int = 0, **options: object) -> object:
        """Record `stack` or `cat` of many tensors as one call that takes any number of them."""
        if options or type(dim) is not int or len(xs) <= _FEW:
            return NotImplemented
        if not all(self._is_own(x) and x.row_type is xs[0].row_type for x in xs):
            return NotImplemented
        if not -(rank := xs[0].dim() + (func is torch.stack)) <= dim < rank:
            return NotImplemented
        dim, emit = dim % rank, self._recorder.emit
        whole = self._recorder.stack(xs[0].row_type, [x._value for x in xs], dim)
        if func is torch.cat:
            whole = emit(Tensor.flatten, whole, dim, dim + 1)
            self._aliases.make_roots([whole._value])
            self._aliases.strides.note_contiguous(whole._value)
            return whole
        return emit(Tensor.clone, whole, memory_format=torch.contiguous_format) if dim else whole

    def _unbind(self, _: Func, x: Pending, dim: int = 0, **options: object) -> object:
        """Record `unbind` into many rows as one call that gives any number of them."""
        if options or type(dim) is not int or not -x.dim() <= dim < x.dim() or x.shape[dim] <= _FEW:
            return NotImplemented
        group = self._recorder.unbind(x, dim)
        return tuple([self._builder.pending(group.member_type, y) for y in group.members])

    def _index(self, func: Func, x: Tensor, index: object, *value: object) -> object:
        """Index by a mask's true places instead of the mask, and read a slice's pending bounds."""
        items, dim = index if type(index) is tuple else (index,), 0
        plain: list[object] = []
        is_changed, has_dots = False, EllipsisType in map(type, items)
        # One number that is written by a mask alone needs no count of the mask's places.
        fills = value and not _is_array(value[0]) and sum(map(_is_array, items)) == 1
        for item in items:
            bounds = (item.start, item.stop, item.step) if type(item) is slice else ()
            if Pending in map(type, bounds):
                item = slice(*[y if y is None else int(self._read(y)) for y in bounds])
                is_changed = True
            is_mask = isinstance(item, Tensor) and item.dtype is torch.bool and item.dim()
            if is_mask and not (fills or has_dots):
                if item.shape != x.shape[dim : (dim := dim + item.dim())]:
                    return NotImplemented  # so that torch raises
                plain, is_changed = [*plain, *self._true_places(item)], True
            else:
                plain.append(item)
                dim += item is not None
        if not is_changed:
            return NotImplemented
        index = tuple(plain) if plain[1:] else plain[0]
        return self._recorder.torch_calls.call(func, (x, index, *value), {})

    def _select(self, _: Func, x: Any = None, mask: Any = None, **more: object) -> object:
        """Record `masked_select` as indexing by the mask."""
        if more or x.shape != mask.shape or mask.dtype is not torch.bool or not x.dim():
            return NotImplemented
        return self._index(Tensor.__getitem__, x, mask)

    def _repeat(
        self, _: Func, x: Any = None, repeats: object = None, dim: Any = None, **more: object
    ) -> object:
        """Record `repeat_interleave` by a tensor of counts as `index_select`."""
        if (
            more
            or dim is None
            or not isinstance(repeats, Tensor)
            or repeats.shape != (x.shape[dim],)
        ):
            return NotImplemented
        index = torch.repeat_interleave(self._read(repeats))
        return self._recorder.torch_calls.dispatch(torch.index_select, (x, dim, index), {})

    def _compare(self, func: Func, *args: Tensor, **options: object) -> object:
        """Give a pending value for `equal` or `allclose`, since the example cannot pause here.

        A caller that only branches on the result cannot tell it from a `bool`, and pauses there.
        """
        if len(args) < 2 or args[0].shape != args[1].shape or not self._reader.should_put_off():
            return NotImplemented
        if not only_branches(calling_frame()):
            return NotImplemented
        each = torch.isclose if func is torch.allclose else torch.eq
        return self._recorder.emit(Tensor.all, self._recorder.emit(each, *args, **options))

    def _reshape(self, func: Func, x: Pending, *args: Any, **options: object) -> object:
        """Record a change of shape in place, such as `squeeze_`, as a view that `x` becomes."""
        emit = self._recorder.emit
        make_deferred_calls(self._builder)
        self._aliases.require_uncopied(x._value)
        if func is Tensor.resize_:
            shape = torch.empty(*args, device="meta").shape
            flat, extra = emit(Tensor.flatten, x), shape.numel() - x.numel()
            flat = emit(torch.constant_pad_nd, flat, (0, extra)) if extra > 0 else flat
            new = emit(Tensor.view, emit(Tensor.narrow, flat, 0, 0, shape.numel()), shape)
        else:
            new = emit(getattr(Tensor, func.__name__[:-1]), x, *args, **options)
        self._groups.point_at(x, new)
        x.row_type, x._is_retired = new.row_type, True
        return x

    def _new(self, _: Func, x: Tensor, *args: Any, **options: Any) -> object:
        """Make `x.new(...)` now, since it needs only the dtype and the device."""
        if any(isinstance(y, Pending) for y in args):
            return NotImplemented
        return torch.empty(0, dtype=x.dtype, device=x.device).new(*args, **options)

    def _move(self, func: Func, x: Tensor, *args: object, **options: object) -> object:
        """Record a copy to a device. One to the host is put off: often it is only read."""
        if not isinstance(x, Pending) or x.example is not self._builder.example:
            return NotImplemented
        if func is Tensor.to and not args and options.keys() == {"memory_format"}:
            return self._in_format(func, x, **options) if type(x) is Pending else NotImplemented
        with without_function_modes():
            device, dtype = destination(func, x, *args, **options)
        items, recorder = (*args, *options.values()), self._recorder
        if context.is_host_copy and (func is Tensor.cpu or str in map(type, items)):
            raise RuntimeError(
                "a copy of the model on the host cannot tell this from staying at home"
            )
        if device == x.device:
            if len(items) == 1 and isinstance(items[0], Tensor):
                return recorder.emit(Tensor.to, x, dtype)
            is_bare = {*map(type, args)} <= {str, torch.device} and options.keys() <= _PLACES
            return x if is_bare else NotImplemented
        if device == HOST:  # `x` may be written to before the copy is made
            x = self._builder.pending(x.row_type, self._groups.in_one_piece(x))
        source, mode = x if dtype == x.dtype else recorder.emit(Tensor.to, x, dtype), current_mode()
        if device != HOST:
            return self._groups.copied_to(source, device)

        def copy() -> Pending:
            with mode.entered():
                return recorder.groups.copied_to(source, HOST)

        return deferred(self._builder, source.row_type, copy, copy_of=source)

    def _ask(self, func: Func, x: Pending, *args: object, **options: object) -> object:
        """Answer a question about the strides that a value would have in a loop."""
        return self._aliases.strides.ask(x._value, x.row_type, lambda y: func(y, *args, **options))

    def _in_format(self, func: Func, x: Pending, *args: object, **how: object) -> object:
        """Return a value as it is if it has the wanted `memory_format`, and else a clone."""
        if args or not how:
            return NotImplemented
        is_same = self._ask(lambda y: func(y, **how) is y, x)
        return x if is_same else self._recorder.emit(Tensor.clone, x, **how)

    def _by_memory(self, func: Func, x: Pending, *_: object, **__: object) -> object:
        """Allow a call that counts from the start of memory only if the value fills its own."""
        if self._aliases.may_be_view(x._value) or not self._ask(Tensor.is_contiguous, x):
            raise NeedsLoop(
                f"{func.__name__} cannot be used with a pending value that is a view or is not "
                "contiguous. Use it on a contiguous clone, or use unfold."
            )
        return NotImplemented

    def _view_as(self, _: Func, x: Pending, other: object = None, **__: object) -> object:
        """Anchor `x.view_as(x)`, which `torch.autograd.functional` makes to differentiate by."""
        if x is not other or self._recorder.weaving or not torch.is_grad_enabled():
            return NotImplemented
        self._gradients.anchored(view := self._recorder.emit(Tensor.view, x, x.shape))
        return view


def _is_array(x: object) -> bool:
    return x.ndim > 0 if isinstance(x, Tensor | np.ndarray) else isinstance(x, list | tuple)


RESHAPES = {Tensor.squeeze_, Tensor.unsqueeze_, Tensor.t_, Tensor.transpose_}
RESHAPES |= {Tensor.swapaxes_, Tensor.swapdims_}
_BY_MEMORY = [torch.as_strided, torch.as_strided_scatter, Tensor.storage_offset]
_BY_MEMORY += [Tensor.as_strided, Tensor.as_strided_scatter]
ALWAYS_LOOKED_AT = {torch.unbind, Tensor.unbind, Tensor.view_as, *_BY_MEMORY}
"""These get no shortcuts, since their types alone do not tell how to record them."""
_OF_OWN_VALUE: dict[object, Func] = {
    Tensor.contiguous: Rewriter._in_format,
    Tensor.view_as: Rewriter._view_as,
    **dict.fromkeys([torch.unbind, Tensor.unbind], Rewriter._unbind),
    **dict.fromkeys([*RESHAPES, Tensor.resize_], Rewriter._reshape),
    **dict.fromkeys(_BY_MEMORY, Rewriter._by_memory),
    **dict.fromkeys([Tensor.stride, Tensor.is_contiguous, Tensor.dim_order], Rewriter._ask),
}
"""These apply only if the first argument is a pending value of the running example."""
REWRITES: dict[object, Func] = {
    **_OF_OWN_VALUE,
    **dict.fromkeys([torch.stack, torch.cat], Rewriter._join),
    **dict.fromkeys([Tensor.__getitem__, Tensor.__setitem__], Rewriter._index),
    **dict.fromkeys([torch.masked_select, Tensor.masked_select], Rewriter._select),
    **dict.fromkeys([torch.repeat_interleave, Tensor.repeat_interleave], Rewriter._repeat),
    **dict.fromkeys([torch.allclose, torch.equal], Rewriter._compare),
    **dict.fromkeys(MOVES, Rewriter._move),
    Tensor.new: Rewriter._new,
}
