"""Make changes in place into new values, so that all tensors which share the memory see them.

A pending value that is written to stands for the new value from then on, and so do its root and the
root's other views. A real tensor that gets pending numbers is adopted: for the rest of the batch a
pending value stands in for it, and at the end it is given its numbers.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, UntypedStorage

from treefold._device.staged import DATA, device_of, stage
from treefold._eager.aliases import REAL, Region
from treefold._eager.deferred import resolved
from treefold._eager.saved import Saved
from treefold._eager.torch_recorder import TorchRecorder
from treefold._ir.outcome import NeedsLoop
from treefold._ir.rows import RowType
from treefold._ir.values import materialise
from treefold._record.pending import Anchor, Pending, tracked_anchor
from treefold._torch.internals import shares_memory, view_base, without_function_modes


class _Adopted(NamedTuple):
    tensor: weakref.ref[Tensor]
    pending: Pending
    has_history: bool = True
    """False if the tensor was made here, to cover memory whose own tensor has gaps."""


class Writes:
    def __init__(self, recorder: TorchRecorder, saved: Saved) -> None:
        self._recorder, self._builder, self._aliases = recorder, recorder.builder, recorder.aliases
        self._grad = torch.is_grad_enabled()
        self._adopted = weakref.WeakKeyDictionary[UntypedStorage, _Adopted]()
        self._saved, self._is_plain = saved, False

    def point(self, x: Pending, new: Pending) -> None:
        """Make `x`, which was written to, hold `new`, and show the change to its views."""
        aliases, builder = self._aliases, self._builder
        if self._is_plain or (owner := aliases.owner(x._value)) is None:
            return self._point(x, new)
        if notes := aliases.notes.get(owner):
            aliases.require_uncopied(x._value)
            if any(ref() is not None for ref in notes.lent):
                raise _unseen_change(x.row_type)
            if notes.has_data:
                self._saved.require_unsaved([x._value])
        if owner != REAL and owner not in builder.constants.owned:
            self._adopt_viewed(owner)
        others = self._others(x, owner)
        if not others and self._is_followed(owner):
            return self._point(x, new)
        own = None if owner == REAL else aliases.place(x._value, x.row_type)
        places = [aliases.place(y._value, y.row_type) for y in others]
        is_anchored = any(tracked_anchor(y) is not None for y in others)
        if own is None or None in places or is_anchored or not self._is_followed(own.root):
            raise _unseen_change(x.row_type)
        shared = [(y, p) for y, p in zip(others, places, strict=True) if p and p.root == own.root]
        if not shared:
            return self._point(x, new)
        self._spread(x, new, own, shared)
        if notes and notes.has_data:
            aliases.note_data(x._value)

    def _point(self, x: Pending, new: Pending) -> None:
        if type(x) is Pending:
            self._builder.note_successor(new._value, x._value)
        self._recorder.groups.point_at(x, new)

    def _others(self, x: Pending, owner: int | None) -> list[Pending]:
        live = self._builder.live() if owner is not None else ()
        return [y for y in live if y is not x and self._aliases.owner(y._value) == owner]

    def sharers(self, x: Pending) -> list[Pending] | None:
        """Return the other values in use that may share its memory, or None if real ones may."""
        if (owner := self._aliases.owner(x._value)) is None:
            return []
        is_plain = self._is_followed(owner) and owner not in self._aliases.notes
        return self._others(x, owner) if is_plain else None

    def require_unshared(
        self, storage: UntypedStorage, stacked: Sequence[int], is_unversioned: bool
    ) -> None:
        """Refuse a write to real memory that views of its `stacked` copies would not see."""
        aliases, builder = self._aliases, self._builder
        if not (stacked or builder.anchored or aliases.lenders):  # quickly, as is usual
            return
        refs = builder.anchored.get(builder.example, {}).values()
        anchored = [x for ref in refs if (x := ref()) is not None and _is_over(x, storage)]
        values = [*stacked, *[x._value for x in anchored]]
        if (lender := aliases.lenders.get(storage)) is not None:
            values.append(lender)
        if owners := set(map(aliases.owner, values)) - {None}:
            for y in builder.in_use() if stacked else builder.live():
                if aliases.owner(y._value) in owners and not any(y is x for x in anchored):
                    raise _unseen_change(y.row_type)
        if is_unversioned:
            self._saved.require_unsaved(values)
        for x in anchored:
            x._anchor = x._anchor and Anchor(x._anchor.tensor)  # so that it follows any write

    def _adopt_viewed(self, value: int) -> None:
        """Adopt the real tensor that a pending index has picked from, as in `counts[k] += 1`."""
        with without_function_modes():
            x = self._builder.constants.origin(value)
            if x is None or type(x) not in DATA or self.has_adopted(x):
                return
            if (x.requires_grad and x.is_leaf) or not (_fills_its_memory(x) and can_adopt(x)):
                return
        self.adopt(x)

    def _is_followed(self, root: int) -> bool:
        """Tell whether a root is no real tensor, or has a stand-in."""
        constants = self._builder.constants
        return root != REAL and (not constants.is_tensor(root) or root in constants.owned)

    def _spread(
        self, x: Pending, new: Pending, place: Region, others: list[tuple[Pending, Region]]
    ) -> None:
        """Write to the root and take each view anew, so its gradient goes through the root."""
        root = self._builder.pending(place.root_type, place.root)
        self._is_plain = True
        try:
            if _is_whole(place) and not place.detached:
                root._value = new._value
            else:
                with torch.set_grad_enabled(torch.is_grad_enabled() and not place.detached):
                    if index := _coordinates(place):
                        self._recorder.emit(Tensor.index_put_, root, index, new)
                    else:
                        self._recorder.emit(Tensor.put_, root, place.elements, new)
        finally:
            self._is_plain = False
        self._builder.note_successor(root._value, place.root)
        for y, own in [(x, place), *others]:
            if y._value == place.root:
                self._point(y, root)
            else:
                self._point(y, new if y is x and own.detached else self._view(root, own))
                self._aliases.put(y._value, own._replace(root=root._value))

    def _view(self, root: Pending, place: Region) -> Pending:
        emit = self._recorder.emit
        with torch.set_grad_enabled(self._grad):
            if index := _coordinates(place):
                view = emit(torch.ops.aten.index.Tensor, root, index)
            else:
                view = emit(torch.take, root, place.elements)
            return emit(Tensor.detach, view) if place.detached else view

    def adopt(self, x: Tensor) -> None:
        """Let a pending value stand in for all of a real tensor's memory."""
        with without_function_modes():
            root = base = view_base(x)
            storage = x.untyped_storage()
            if not _fills_its_memory(root):
                if root.requires_grad:
                    raise NeedsLoop(
                        "a pending value is written into a tensor that needs a gradient and has "
                        "gaps in its memory. Write into a contiguous one."
                    )
                root = _all_of(storage, root)
            if root.is_leaf and root.requires_grad and torch.is_grad_enabled():
                raise RuntimeError("a leaf tensor that requires grad is changed in place")
            pending = self._viewed_value(root)
        if pending is None:
            pending = self._builder.pending(*self._builder.constants.add_owned(root))
        self._adopted[storage] = _Adopted(weakref.ref(root), pending, root is base)
        self._builder.has_stand_ins = True

    def _viewed_value(self, root: Tensor) -> Pending | None:
        """Return the constant that a real tensor is already, if pending views of it are in use."""
        builder, constants = self._builder, self._builder.constants
        owners = {self._aliases.owner(x._value) for x in builder.live()}
        origins = {value: constants.origin(value) for value in owners if value is not None}
        viewed = [value for value, x in origins.items() if x is not None and shares_memory(x, root)]
        if not viewed:
            return None
        row_type = RowType.of(root).on(constants.setting.away(device_of(root)))
        only = cast(Tensor, origins[viewed[0]])
        if viewed[1:] or only.shape != root.shape or not _fills_its_memory(only):
            raise _unseen_change(row_type)
        constants.owned.add(viewed[0])
        return builder.pending(row_type, viewed[0])

    def __bool__(self) -> bool:
        """Tell whether any real tensor has a stand-in."""
        return bool(self._adopted)

    def has_adopted(self, x: Tensor) -> bool:
        """Tell whether a tensor's memory has a stand-in. Function modes must be off."""
        return bool(self._adopted) and x.untyped_storage() in self._adopted

    def adopted_memory(self) -> list[UntypedStorage]:
        return list(self._adopted)

    def stand_in(self, x: Tensor) -> Tensor:
        """Return the pending value for a tensor whose memory is adopted, or else the tensor."""
        if not (found := self._find(x)):
            return x
        root, place = found
        if place is None:
            return root
        view = self._view(root, place)
        self._aliases.put(view._value, place)
        if place.detached:  # it would need a history of its own
            self._aliases.join(view._value, root._value)
        return view

    def whole_stand_in(self, x: Tensor) -> Tensor:
        """Return the stand-in, even a split one, of a tensor that is all its memory. Else `x`."""
        with without_function_modes():
            found = x.layout == torch.strided and self._adopted.get(x.untyped_storage())
            return found.pending if found and _is_all_of(x, found) else x

    def is_view_of_adopted(self, x: Tensor) -> bool:
        return bool(self) and type(x) in DATA and (self._find(x) or (x, None))[1] is not None

    def refuse_views(self, tensors: Iterable[Tensor]) -> None:
        """Refuse views of adopted tensors: each use takes one anew, which splits its gradient."""
        if any(map(self.is_view_of_adopted, tensors)):
            raise NeedsLoop(
                "a hook or a gradient is asked of a view of a tensor that pending values were "
                "written into. Ask it of a clone, and use that."
            )

    def _find(self, x: Tensor) -> tuple[Pending, Region | None] | None:
        """Return the stand-in for a tensor's memory, and the tensor's place if it is a view."""
        with without_function_modes():
            found = x.layout == torch.strided and self._adopted.get(x.untyped_storage())
            if not found:
                return None
            root = found.pending
            if root.example is not self._builder.example or root.dtype != x.dtype:
                raise NeedsLoop(
                    f"example {root.example.index} has written a pending value into a "
                    f"{root.row_type} tensor that examples share. Let each make its own, or "
                    "return the value."
                )
            is_all, tensor = _is_all_of(x, found), found.tensor()
            # A region tells where numbers lie, but not that a view conjugates or negates them.
            if not is_all and any(y.is_conj() or y.is_neg() for y in (x, tensor) if y is not None):
                raise _unseen_change(root.row_type)
        root = resolved(root)
        if is_all:
            return root, None
        with without_function_modes():
            is_detached = self._grad and not self._has_its_history(x, found)
            place = Region.whole(root._value, root.row_type)
            elements = place.elements.as_strided(x.shape, x.stride(), x.storage_offset())
        return root, place._replace(elements=elements, detached=is_detached)

    def _has_its_history(self, x: Tensor, found: _Adopted) -> bool:
        """Tell whether a view shares the gradient too, unlike one from `detach` or `.data`."""
        base = view_base(x)
        if base is found.tensor() or not found.has_history:
            return True
        if base.requires_grad:
            raise NeedsLoop(
                "a pending value was written to the .data of a tensor that needs a gradient. "
                "Make a new tensor instead."
            )
        return False

    def takes_back(self, x: Tensor, numbers: Tensor) -> bool:
        """Record `x.data = numbers` if that is its own memory, as in `x.data += y`. Tell if so."""
        with without_function_modes():
            found = self._adopted.get(storage := x.untyped_storage())
            if not found or found.pending is not numbers or x.requires_grad:
                return False
            self._adopted[storage] = found._replace(tensor=weakref.ref(view_base(x)))
        detached = self._recorder.emit(Tensor.detach, numbers)
        self._recorder.groups.point_at(found.pending, self._recorder.emit(Tensor.clone, detached))
        return True

    def finish(self) -> None:
        """Give their numbers to the tensors in use that ended examples have adopted."""
        for storage, (tensor, pending, _) in list(self._adopted.items()):
            if not pending.example.source.finished:
                continue
            del self._adopted[storage]
            if pending.example.errors:
                continue
            numbers = materialise(pending)
            if (root := tensor()) is None:
                root = _all_of(storage, numbers).view(numbers.shape)
            with torch.set_grad_enabled(self._grad and not (root.is_leaf and root.requires_grad)):
                same = root.shape == numbers.shape and root.is_contiguous()  # or after `t_()`
                target = root if same else root.as_strided([numbers.numel()], [1], 0)
                target.copy_(numbers.reshape(target.shape))


def _unseen_change(type: RowType) -> NeedsLoop:
    return NeedsLoop(
        f"a pending {type} is changed in place while it shares memory with a tensor "
        "that would not see the change: a weight, a real tensor, a list, a hooked value "
        "or an operation's argument. Change a clone, or write x = x + y."
    )


def _coordinates(place: Region) -> list[Tensor] | None:
    """Return an index for a region in deterministic mode, which refuses the quicker `put_`."""
    if not (torch.are_deterministic_algorithms_enabled() and place.root_type.shape):
        return None
    with without_function_modes():
        return list(torch.unravel_index(place.elements, place.root_type.shape))


def can_adopt(x: Tensor) -> bool:
    """Tell whether a tensor has memory that NumPy, which would miss a stand-in, does not share."""
    with without_function_modes():
        return bool(x.numel() and (not x.is_cpu or x.untyped_storage().resizable()))


def _all_of(storage: UntypedStorage, like: Tensor) -> Tensor:
    """Return a flat tensor over some memory, which is staged if `like` is."""
    with without_function_modes():
        x = torch.empty(0, dtype=like.dtype, device=storage.device).set_(storage)
        return x if (home := device_of(like)) == x.device else stage(x, home)


def _fills_its_memory(x: Tensor) -> bool:
    return x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes()


def _is_all_of(x: Tensor, adopted: _Adopted) -> bool:
    return x is adopted.tensor() and x.shape == adopted.pending.shape and x.is_contiguous()


def _is_over(x: Pending, storage: UntypedStorage) -> bool:
    anchor = tracked_anchor(x)
    with without_function_modes():
        return anchor is not None and anchor.untyped_storage() is storage


def _is_whole(place: Region) -> bool:
    with without_function_modes():
        whole = Region.whole(place.root, place.root_type).elements
        return place.elements.shape == whole.shape and torch.equal(place.elements, whole)
