"""Make changes in place into new values, so that all tensors which share the memory see them.

A pending value that is written to stands for the new value from then on, and so do its root and the
root's other views. A real tensor that gets pending numbers is adopted: for the rest of the batch a
pending value stands in for it, and at the end it is given its numbers.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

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
    """False if the tensor is only a stand-in for memory whose own tensor has gaps."""


class Writes:
    def __init__(self, recorder: TorchRecorder, saved: Saved) -> None:
        self._recorder, self._builder, self._aliases = recorder, recorder.builder, recorder.aliases
        self._grad = torch.is_grad_enabled()
        self._adopted: weakref.WeakKeyDictionary[Any, _Adopted] = weakref.WeakKeyDictionary()
        self._saved, self._is_plain = saved, False

    def point(self, x: Pending, new: Pending) -> None:
        """`x` has been written to, and `new` is what it holds now."""
        aliases, builder = self._aliases, self._builder
        if self._is_plain or (family := aliases.family(x.value)) is None:
            return self._point(x, new)
        if notes := aliases.notes.get(family):
            aliases.require_uncopied(x.value)
            if any(ref() is not None for ref in notes.lent):
                raise _unseen_change(x.row_type)
            if notes.has_data:
                self._saved.require_unsaved([x.value])
        if family != REAL and family not in builder.constants.owned:
            self._adopt_viewed(family)
        others = self._others(x, family)
        if not others and self._is_followed(family):
            return self._point(x, new)
        own = None if family == REAL else aliases.place(x.value, x.row_type)
        places = [aliases.place(y.value, y.row_type) for y in others]
        if (
            own is None
            or None in places
            or any(map(_is_anchored, others))
            or not self._is_followed(own.root)
        ):
            raise _unseen_change(x.row_type)
        shared = [(y, p) for y, p in zip(others, places, strict=True) if p and p.root == own.root]
        if not shared:
            return self._point(x, new)
        self._spread(x, new, own, shared)
        if notes and notes.has_data:
            aliases.note_data(x.value)

    def _point(self, x: Pending, new: Pending) -> None:
        if type(x) is Pending:
            self._builder.note_successor(new.value, x.value)
        self._recorder.groups.point_at(x, new)

    def _others(self, x: Pending, family: int | None) -> list[Pending]:
        live = self._builder.live() if family is not None else ()
        return [y for y in live if y is not x and self._aliases.family(y.value) == family]

    def sharers(self, x: Pending) -> list[Pending] | None:
        """The other values in use that may share its memory. None if a real tensor may."""
        if (family := self._aliases.family(x.value)) is None:
            return []
        is_plain = self._is_followed(family) and family not in self._aliases.notes
        return self._others(x, family) if is_plain else None

    def require_unshared(
        self, storage: UntypedStorage, stacked: Sequence[int], is_unversioned: bool
    ) -> None:
        """Call it before a write to real memory, of which these values are copies."""
        aliases, builder = self._aliases, self._builder
        if not (stacked or builder.anchored or aliases.lenders):  # quickly, as is usual
            return
        refs = builder.anchored.get(builder.example, {}).values()
        anchored = [x for ref in refs if (x := ref()) is not None and _is_over(x, storage)]
        values = [*stacked, *[x.value for x in anchored]]
        if (lender := aliases.lenders.get(storage)) is not None:
            values.append(lender)
        if families := set(map(aliases.family, values)) - {None}:
            for y in builder.in_use() if stacked else builder.live():
                if aliases.family(y.value) in families and not any(y is x for x in anchored):
                    raise _unseen_change(y.row_type)
        if is_unversioned:
            self._saved.require_unsaved(values)
        for x in anchored:
            x._anchor = x._anchor and Anchor(x._anchor.tensor)  # so that it follows any write

    def _adopt_viewed(self, value: int) -> None:
        """A real tensor that a pending index has picked from, as in `counts[k] += 1`."""
        with without_function_modes():
            x = self._builder.constants.origin(value)
            if x is None or type(x) not in DATA or self.has_adopted(x):
                return
            if (x.requires_grad and x.is_leaf) or not (_fills_its_memory(x) and can_adopt(x)):
                return
        self.adopt(x)

    def _is_followed(self, root: int) -> bool:
        """Whether a root is no real tensor, or has a pending value that stands for it."""
        constants = self._builder.constants
        return root != REAL and (not constants.is_tensor(root) or root in constants.owned)

    def _spread(
        self, x: Pending, new: Pending, place: Region, others: list[tuple[Pending, Region]]
    ) -> None:
        """As in torch, each view is taken anew, so that its gradient goes through the root."""
        root = self._builder.pending(place.root_type, place.root)
        self._is_plain = True
        try:
            if _is_whole(place) and not place.detached:
                root.value = new.value
            else:
                with torch.set_grad_enabled(torch.is_grad_enabled() and not place.detached):
                    _put(self._recorder, root, place, new)
        finally:
            self._is_plain = False
        self._builder.note_successor(root.value, place.root)
        for y, own in [(x, place), *others]:
            if y.value == place.root:
                self._point(y, root)
            else:
                self._point(y, new if y is x and own.detached else self._view(root, own))
                self._aliases.catch_up()
                self._aliases.put(y.value, own._replace(root=root.value))

    def _view(self, root: Pending, place: Region) -> Pending:
        with torch.set_grad_enabled(self._grad):
            view = _take(self._recorder, root, place)
            return self._recorder.emit(Tensor.detach, view) if place.detached else view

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
        """The constant that a real tensor is already, if the example holds pending views of it."""
        builder, constants = self._builder, self._builder.constants
        families = {self._aliases.family(x.value) for x in builder.live()}
        origins = {value: constants.origin(value) for value in families if value is not None}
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
        """Whether any real tensor has a stand-in."""
        return bool(self._adopted)

    def has_adopted(self, x: Tensor) -> bool:
        """Function modes must be off."""
        return bool(self._adopted) and x.untyped_storage() in self._adopted

    def adopted_memory(self) -> list[UntypedStorage]:
        return list(self._adopted)

    def stand_in(self, x: Tensor) -> Tensor:
        """The pending value for a real tensor whose memory is adopted, or else the tensor."""
        return self._stand_in(*found) if (found := self._find(x)) else x

    def whole_stand_in(self, x: Tensor) -> Tensor:
        """The same for a tensor that is all of its memory. The value may be split into rows."""
        with without_function_modes():
            found = x.layout == torch.strided and self._adopted.get(x.untyped_storage())
            return found.pending if found and _is_all_of(x, found) else x

    def is_view_of_adopted(self, x: Tensor) -> bool:
        return bool(self) and type(x) in DATA and (self._find(x) or (x, None))[1] is not None

    def refuse_views(self, tensors: Iterable[Tensor]) -> None:
        """Each use of a real view takes it anew, so no one value would get all its gradient."""
        for found in [self._find(x) for x in tensors if type(x) in DATA]:
            if found and found[1]:
                raise NeedsLoop(
                    "a hook or a gradient is asked of a view of a tensor that pending values were "
                    "written into. Ask it of a clone, and use that."
                )

    def _find(self, x: Tensor) -> tuple[Pending, Region | None] | None:
        """The stand-in for all of a tensor's memory, and its place there unless it is that."""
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
            is_all = _is_all_of(x, found)
        root = resolved(root)
        if is_all:
            return root, None
        with without_function_modes():
            is_detached = self._grad and not self._has_its_history(x, found)
            place = Region.whole(root.value, root.row_type)
            elements = place.elements.as_strided(x.shape, x.stride(), x.storage_offset())
        return root, place._replace(elements=elements, detached=is_detached)

    def _stand_in(self, root: Pending, place: Region | None) -> Pending:
        if place is None:
            return root
        view = self._view(root, place)
        self._aliases.catch_up()
        self._aliases.put(view.value, place)
        if place.detached:  # it would need a history of its own
            self._aliases.join(view.value, root.value)
        return view

    def _has_its_history(self, x: Tensor, found: _Adopted) -> bool:
        """False for what came of `detach` or `.data`, which shares only the memory."""
        base = view_base(x)
        if base is found.tensor() or not found.has_history:
            return True
        if base.requires_grad:
            raise NeedsLoop(
                "a pending value was written to the .data of a tensor that needs a gradient. "
                "Make a new tensor instead."
            )
        return False

    def takes_back(self, x: Tensor, numbers: Any) -> bool:
        """Whether `x.data = numbers` gives a real tensor its own memory, as in `x.data += y`."""
        with without_function_modes():
            found = self._adopted.get(storage := x.untyped_storage())
            if not found or found.pending is not numbers or x.requires_grad:
                return False
            self._adopted[storage] = found._replace(tensor=weakref.ref(view_base(x)))
        self._recorder.groups.point_at(
            numbers, self._recorder.emit(Tensor.clone, self._recorder.emit(Tensor.detach, numbers))
        )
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
    """In deterministic mode, which refuses the quicker `put_` and so the derivative of `take`."""
    if not (torch.are_deterministic_algorithms_enabled() and place.root_type.shape):
        return None
    with without_function_modes():
        return list(torch.unravel_index(place.elements, place.root_type.shape))


def _put(recorder: TorchRecorder, root: Pending, place: Region, x: Pending) -> None:
    if index := _coordinates(place):
        recorder.emit(Tensor.index_put_, root, index, x)
    else:
        recorder.emit(Tensor.put_, root, place.elements, x)


def _take(recorder: TorchRecorder, root: Pending, place: Region) -> Pending:
    index = _coordinates(place)
    call = (
        (torch.ops.aten.index.Tensor, root, index) if index else (torch.take, root, place.elements)
    )
    view: Pending = recorder.emit(*call)
    return view


def can_adopt(x: Tensor) -> bool:
    """NumPy, which fixes the size of the memory that it shares, would not see a stand-in."""
    with without_function_modes():
        return bool(x.numel() and (not x.is_cpu or x.untyped_storage().resizable()))


def _all_of(storage: Any, like: Tensor) -> Tensor:
    """A flat tensor over some memory, which is staged if its other tensors are."""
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


def _is_anchored(x: Pending) -> bool:
    return tracked_anchor(x) is not None


def _is_whole(place: Region) -> bool:
    with without_function_modes():
        whole = Region.whole(place.root, place.root_type).elements
        return place.elements.shape == whole.shape and torch.equal(place.elements, whole)
