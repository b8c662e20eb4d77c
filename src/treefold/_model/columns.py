"""Turn examples that differ only in sizes and numbers into a pattern and a column per slot."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor

from treefold._ir.containers import split_any
from treefold._ir.pattern import Erased, is_erasable
from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import Container, Static, Structure
from treefold._ir.values import Setting
from treefold._model.examples import Each, Examples
from treefold._ops.objects import Flattened, Flattener
from treefold._ops.splitter import Splitter
from treefold._ops.steps import AlikeCalls
from treefold._ragged.arrays import Ints, bounds, slices
from treefold._ragged.jagged import Jagged
from treefold._ragged.ragged import is_group
from treefold._ragged.sizes import Shapes
from treefold._record.arguments import MAX_STACKED_REUSED
from treefold._state.effects import Refused
from treefold._torch.calls import Kwargs

_SAMPLE = 8
# Packing raises for a tensor on another device, and the recorder then takes the batch.
_SHAPE, _TRAITS = attrgetter("shape"), attrgetter("dtype", "is_cpu", "layout")


class Unusual(Exception):
    """The examples differ in more than sizes and numbers, or hold tensors that need more care."""


def keywords_of(examples: Examples, kwargs: Kwargs) -> list[Kwargs]:
    """Return each example's keyword arguments."""
    own = [x.items if type(x) is Each else [x] * len(examples) for x in kwargs.values()]
    rows = zip(*own, strict=True)
    return [dict(zip(kwargs, row, strict=True)) for row in rows] if own else [{}] * len(examples)


def differ_in_form(examples: Examples, kwargs: Kwargs) -> bool:
    """Tell whether most of the first few examples have an outline of their own, as trees do."""
    pairs = list(zip(examples[:_SAMPLE], keywords_of(examples, kwargs), strict=False))
    try:
        return len({Flattener()(*x).outline for x in pairs}) > max(len(pairs) // 2, 1)
    except Refused:
        return True


class Columns(AlikeCalls):
    """What the examples have at each place of their arguments. It is also a splitter's sink."""

    def __init__(self, setting: Setting, examples: Examples, keywords: Sequence[Kwargs]) -> None:
        self.setting, self.count = setting, len(examples)
        self.tensors: list[Sequence[Tensor]] = []
        self.flattened: Sequence[Flattened] = ()
        self._axes: list[Sequence[int]] = []
        self._numbers: list[Sequence[float]] = []
        self.pattern = Splitter(self).for_one(None, examples[0], keywords[0], is_traced=True)
        if keywords[0]:
            self._collect(self.pattern.items[0], keywords)
        self._collect(Container(tuple, self.pattern.items[1:]), examples)
        given = [*chain.from_iterable(self.tensors)] if self.tensors[1:] else []
        rows = zip(*self.tensors, strict=True) if len(set(map(id, given))) < len(given) else ()
        if any(len(set(map(id, row))) < len(row) for row in rows):
            raise Unusual
        self.sizes = list(zip(*self._axes, *self._numbers, strict=True)) or [()] * self.count
        self.rank = len(self._axes)
        self._edges = bounds([x[0].ndim for x in self.tensors])

    @staticmethod
    def of_objects(
        setting: Setting,
        examples: Examples,
        keywords: Sequence[Kwargs],
        flatten: Flattener,
    ) -> "Columns":
        """Take the examples apart by their outlines, which must be equal."""
        flattened = list(map(flatten, examples, keywords))
        leaves = [(x.outline, *x.leaves) for x in flattened]
        columns = Columns(setting, leaves, [{}])
        columns.flattened = flattened
        return columns

    def packed(self, chosen: Ints) -> list[Jagged]:
        is_all, axes, device = len(chosen) == self.count, self.axes[chosen], self.setting.device
        return [
            Jagged.of(x if is_all else [x[i] for i in chosen], Shapes.of(axes[:, part], device))
            for x, part in zip(self.tensors, slices(self._edges), strict=True)
        ]

    def add(self, constant: Tensor) -> tuple[RowType, None]:
        if type(constant) is not Tensor or constant.layout != torch.strided:
            raise Unusual
        return RowType.of(constant), None

    def add_rows(self, tensor: Tensor) -> NoReturn:
        raise Unusual

    def _collect(self, part: Structure, items: Sequence[Any]) -> None:
        """Take the examples' values for one part of the first example's pattern."""
        if len(set(map(type, items))) > 1:
            raise Unusual
        if isinstance(part, Slot):
            shapes = list(map(_SHAPE, items))
            if len(set(map(_TRAITS, items))) > 1 or len(set(map(len, shapes))) > 1:
                raise Unusual
            if any(map(is_group, items)):
                raise Unusual
            self._axes += zip(*shapes, strict=True)
            is_reused = items[0] is items[-1] and items[0].numel() > MAX_STACKED_REUSED
            if items[0].device != self.setting.device or (is_reused and self.count > 1):
                raise Unusual
            self.tensors.append(items)
        elif isinstance(part, Container):
            if type(items[0]) is not tuple:
                shells, items = zip(*map(split_any, items), strict=True)
                if len(set(shells)) > 1:
                    raise Unusual
            if len(set(map(len, items))) > 1:
                raise Unusual
            for own, column in zip(part.items, zip(*items, strict=True), strict=True):
                self._collect(own, column)
        elif type(part.value) is Erased and all(is_erasable(x, floats=True) for x in items):
            self._numbers.append(items)
        else:
            distinct = {id(x): x for x in items}.values()
            if {x if type(x) is Static else Static(x) for x in distinct} != {part}:
                raise Unusual
