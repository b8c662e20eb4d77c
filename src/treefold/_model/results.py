"""Turn the examples' results, which hold pending values, into the batch's result, which is tensors.

The executor must know all outputs before it runs. So `Results` first lists the values that are
needed in `outputs`, and gives a function that later assembles the result from their tensors.
Numbers and other data on the host are listed in `extras`, and go to the device with the plan.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._device.staged import Staged
from treefold._device.transfers import HOST, moved, with_numbers
from treefold._ir.containers import Keyed, Shell, join, map_leaves, split
from treefold._ir.rows import RowType
from treefold._ir.signature import Signature
from treefold._ir.values import (
    NUMERIC,
    PackedList,
    Setting,
    Value,
    ValueGroup,
    is_list,
    materialise,
    members_of,
    number_of,
    of_many_sizes,
)
from treefold._plan.plan import Output
from treefold._ragged.arrays import Ints, bounds, ints, packed, slices
from treefold._ragged.ragged import Ragged, as_group, is_group
from treefold._ragged.sizes import on_device
from treefold._record.pending import Example, Pending, PendingGroup
from treefold._run.blame import name_example
from treefold._torch.internals import without_function_modes

Assemble = Callable[[Sequence[Tensor]], Any]
"""Makes a result from the tensors that the executor gives for `outputs` and `extras`."""
Collect = Callable[["Results", Sequence[Any]], Assemble]
"""Notes in a `Results` what it needs of the values that some examples returned."""
Form = type | tuple[type, Sequence[Hashable]]
"""What a result has at one path: `Tensor`, `list`, `object`, or a container's class and keys.
A tuple's keys are a `range`. Models pickle their forms, so these must stay plain data."""


class _Extra:
    def __init__(self, get: Assemble, is_group: bool) -> None:
        self.get, self.is_group = get, is_group


class Results:
    """Lists the values that a batch's result needs, and makes the functions that assemble it.

    `forms` has the form and type that earlier batches had at each path, for empty lists there.
    `maker` gives the signature of the call that made a value. `first_values` is what each
    example's value numbers start from, if that is not 0 for all the `examples`.
    """

    def __init__(
        self,
        setting: Setting,
        forms: dict[str, Any],
        examples: Sequence[Example] = (),
        maker: Callable[[int], Signature] | None = None,
        first_values: Ints | None = None,
    ) -> None:
        self.outputs: list[Output] = []
        self.extras: list[Tensor] = []
        """Data on the host. The executor gives their copies after the tensors of `outputs`."""
        self.setting, self._forms, self._examples, self._maker = setting, forms, examples, maker
        self._first_values = ints([0] * len(examples)) if first_values is None else first_values

    def stacked(self, results: Sequence[object]) -> Assemble:
        """Stack the examples' results item by item, with lists as `Ragged`."""
        if not results and "result" not in self._forms:
            raise ValueError(
                "the batch is empty, and the model has not run yet, so the types of its results "
                "are not known"
            )
        return self._column(results, np.arange(len(results)), "result")

    def tensor(self, items: Sequence[object], examples: Ints, type: RowType) -> Assemble:
        """Stack tensors, given whose each is, and their type in case there are none."""
        if not items:
            return self._sent(type.empty(0, HOST))
        return self._column(items, examples, "result")

    def _request(self, row_type: RowType, values: Ints) -> Assemble:
        self.outputs.append(Output(row_type, values))
        return itemgetter(len(self.outputs) - 1)

    def _sent(self, x: Tensor) -> Assemble:
        self.extras.insert(0, x)
        return itemgetter(-len(self.extras))

    def grouped(self, members: Assemble, lengths: Sequence[int]) -> Assemble:
        """Share out stacked members among lists of these lengths."""
        offsets = self._sent(torch.from_numpy(edges := bounds(lengths)))
        return lambda found: _grouped(members(found), edges, with_numbers(offsets(found), edges))

    def packed(self, lists: Sequence[Any], examples: Ints, path: str = "result") -> Assemble | None:
        """Stack the members of lists, if these are all packed alike, without looking at each."""
        if set(map(type, lists)) != {PackedList} or len({x.row_type for x in lists}) > 1:
            return None
        numbers, row_type = np.concatenate([x.numbers for x in lists]), lists[0].row_type
        if row_type is None:
            return self._noting_type(self._plain(numbers), path)
        numbers += self._first_values[examples].repeat(list(map(len, lists)))
        return self._noting_type(self._request(row_type, numbers), path)

    def separate(self, results: Sequence[object]) -> Assemble:
        """Keep a result for each example, with tensors in place of its pending values."""
        # What different operations made is gathered apart, so that backward from one result does
        # not enter, and free, the graph of another that has nothing to do with it.
        numbers: dict[tuple[RowType, Hashable], dict[int, None]] = {}

        def note_value(x: Any, example: int) -> Value:
            value = number_of(x) + int(self._first_values[example])
            maker = self._maker and self._maker(value)
            numbers.setdefault((x.row_type, maker and (maker.family or maker)), {})[value] = None
            return Value(x.row_type, value)

        def note(x: Any, example: int) -> object:
            if isinstance(x := self._own(x, example), PendingGroup | ValueGroup):
                if not x.members:
                    return _Extra(self._sent(x.member_type.on(None).empty(0, HOST)), True)
                members = [note_value(y, example).value for y in members_of(x)]
                return ValueGroup(x.member_type, members)
            if type(x) is Staged:
                with without_function_modes():
                    return _Extra(self._sent(x.clone()), is_group(x))
            return note_value(x, example) if type(x) in (Pending, Value) else x

        noted = [map_leaves(partial(note, example=i), result) for i, result in enumerate(results)]
        many = of_many_sizes({own for own, _ in numbers})
        for own, maker in [key for key in numbers if key[0].pattern in many]:
            found = numbers.pop((own, maker))
            numbers.setdefault((own.pattern, maker), {}).update(found)
        self.outputs += [
            Output(own, ints(list(found)), is_apart=True) for (own, _), found in numbers.items()
        ]

        def assemble(tensors: Sequence[Tensor]) -> object:
            rows = chain.from_iterable(tensors[: len(numbers)])
            by_value = dict(zip(chain.from_iterable(numbers.values()), rows, strict=True))

            def real(x: object) -> object:
                if type(x) is _Extra:
                    return as_group(x.get(tensors)) if x.is_group else x.get(tensors)
                if type(x) is ValueGroup:
                    return as_group(torch.stack([by_value[value] for value in x.members]))
                return by_value[x.value] if type(x) is Value else x

            return map_leaves(real, noted)

        return assemble

    def _own(self, x: object, example: int) -> object:
        """Return an item as it is, or its real tensor if another example recorded it."""
        if not isinstance(x, Pending) or (self._examples and x.example is self._examples[example]):
            return x
        try:
            return materialise(x)
        except RuntimeError as error:
            name_example(error, int(example), len(self._first_values))
            raise

    def _column(self, items: Sequence[Any], examples: Ints, path: str) -> Assemble:
        """Stack what the examples have at one path. `examples` says whose each item is."""
        if stack := self._pending(items, examples):
            return self._noting_type(stack, path)
        classes = set(map(type, items))
        form = self._form(items, classes, examples, path)
        if form is Tensor and not items:
            shape, dtype = self._forms.get(f"{path}.type", ((), None))
            return self._sent(
                torch.empty(0, *shape, dtype=dtype or self.setting.dtype, device=HOST)
            )
        if form is Tensor:
            is_plain = classes <= {bool, int, float}
            stack = self._plain(items) if is_plain else self._mixed(items, examples, path)
            return self._noting_type(stack, path)
        if form is list:
            if not classes <= {list, PackedList}:
                items = list(map(self._own, items, examples.tolist()))
                self._note_member_type(items, f"{path}[:]")
                items = list(map(_packed if _are_alike(items) else members_of, items))
            lengths = list(map(len, items))
            inner = self.packed(items, examples, f"{path}[:]") or self._column(
                list(chain.from_iterable(items)), examples.repeat(lengths), f"{path}[:]"
            )
            return self.grouped(inner, lengths)
        if not isinstance(form, tuple):
            return lambda _: list(items)
        cls, keys = form
        parts = []
        for key in keys:
            get = itemgetter(key) if issubclass(cls, tuple | dict) else attrgetter(str(key))
            parts.append(self._column(list(map(get, items)), examples, f"{path}[{key!r}]"))
        shell = cls if isinstance(keys, range) else Keyed(cls, tuple(keys))
        return lambda tensors: join(shell, [part(tensors) for part in parts])

    def _note_member_type(self, lists: Sequence[Any], path: str) -> None:
        """Remember the type of a group's members, which even an empty group has."""
        if (x := next((x for x in lists if not isinstance(x, list)), None)) is not None:
            type = getattr(x, "member_type", None) or RowType(x.shape[1:], x.dtype)
            self._forms[path], self._forms[f"{path}.type"] = Tensor, (type.shape, type.dtype)

    def _form(self, items: Sequence[Any], classes: set[type], examples: Ints, path: str) -> Form:
        """Return and remember the form that the items share, or raise if they differ."""
        form: Form = self._forms.get(path, Tensor)
        if not items:
            return form
        form = self._forms[path] = _form(items[0])
        if classes == {tuple} and len(set(map(len, items))) == 1:
            return form
        if isinstance(form, tuple) or len(classes) > 1 or Tensor in classes:
            for item, example in zip(items, examples.tolist(), strict=True):
                if not _alike(other := _form(item), form):
                    raise self._differs(path, _show(form, items[0]), _show(other, item), example)
        return form

    def _noting_type(self, stack: Assemble, path: str) -> Assemble:
        dtype, forms = self.setting.dtype, self._forms
        forms[path] = Tensor

        def assemble(tensors: Sequence[Tensor]) -> Tensor:
            result: Tensor = stack(tensors)
            own_dtype = None if result.dtype == dtype else result.dtype  # else the model's
            forms[f"{path}.type"] = tuple(result.shape[1:]), own_dtype
            return result

        return assemble

    def _plain(self, numbers: Sequence[float] | Ints) -> Assemble:
        return self._sent(self.setting.as_tensor(np.array(numbers)))

    def _pending(self, items: Sequence[Any], examples: Ints) -> Assemble | None:
        """Ask for the items if they are their examples' own values, and of one type.

        This is a fast path, since a result at every node makes such columns long.
        """
        cls = type(items[0]) if items else None
        if cls is not Value and not (cls is Pending and self._examples):
            return None
        row_type, owners = items[0].row_type, map(self._examples.__getitem__, examples.tolist())
        if cls is Value:
            values = [x.value for x in items if type(x) is Value and x.row_type is row_type]
        else:
            values = [
                x._value
                for x, owner in zip(items, owners, strict=True)
                if type(x) is Pending and x.row_type is row_type and x.example is owner
            ]
        if len(values) < len(items):
            return None
        return self._request(row_type, packed(values) + self._first_values[examples])

    def _mixed(self, items: Sequence[Any], examples: Ints, path: str) -> Assemble:
        """Stack any mixture of pending values, real tensors and numbers of one shape."""
        items = list(map(self._own, items, examples.tolist()))
        shapes = [tuple(getattr(getattr(x, "row_type", x), "shape", ())) for x in items]
        for shape, example in zip(shapes, examples.tolist(), strict=True):
            if shape != shapes[0]:
                raise self._differs(path, f"shape {[*shapes[0]]}", f"shape {[*shape]}", example)
        places: dict[RowType | None, list[int]] = {}
        for place, item in enumerate(items):
            places.setdefault(getattr(item, "row_type", None), []).append(place)
        real, firsts = places.pop(None, []), self._first_values[examples]
        types, order = list(filter(None, places)), list(chain(*places.values()))
        parts = [
            self._request(row_type, ints([number_of(items[i]) for i in part]) + firsts[part])
            for row_type, part in zip(types, places.values(), strict=True)
        ]
        with without_function_modes():
            tensors = _as_tensors([items[place] for place in real], types, self.setting)
            are_data = [x.is_cpu and not x.requires_grad for x in tensors]
            for is_data in (True, False):
                if own := [i for i, x in enumerate(are_data) if x == is_data]:
                    order += [real[i] for i in own]
                    parts.append(self._stacked([tensors[i] for i in own], is_data))
        if len(parts) == 1:
            return parts[0]
        back = self._sent(torch.from_numpy(ints(order).argsort()))

        def assemble(tensors: Sequence[Tensor]) -> Tensor:
            found = [part(tensors) for part in parts]
            joined = torch.cat([moved(x, found[0].device) for x in found])
            return joined.index_select(0, moved(back(tensors), joined.device))

        return assemble

    def _stacked(self, tensors: list[Tensor], is_data: bool) -> Assemble:
        """Return a function that gives these real tensors, stacked on the model's device.

        With `is_data`, they are on the host and need no gradient, so they go with the `extras`.
        """
        if is_data:
            return self._sent(torch.stack(tensors))
        device = self.setting.device
        return lambda _: torch.stack([moved(x, device) for x in tensors])

    def _differs(self, path: str, first: str, other: str, example: int) -> ValueError:
        error = ValueError(
            f"the results cannot be stacked: {path} has {other} here, but began with {first}. "
            "Return a list or td.ragged(tensor) for something of varying length, or give "
            "autobatch stack=False."
        )
        name_example(error, example, len(self._first_values))
        return error


def without_steps(
    collect: Collect, setting: Setting, forms: dict[str, Any], returned: Sequence[object]
) -> object:
    """Return the batch's result for examples that have returned real values, as in a loop."""
    results = Results(setting, forms, first_values=np.zeros(len(returned), np.int64))
    assemble = collect(results, returned)
    return assemble([moved(x, setting.device) for x in results.extras])


def _form(item: object) -> Form:
    if is_list(item):
        return list
    is_text = isinstance(item, np.ndarray) and item.dtype.kind not in "biufc"
    if isinstance(item, (Value, *NUMERIC)) and not is_text:
        return Tensor
    parts = split(item)
    return container_form(parts[0], len(parts[1])) if parts else object


def container_form(shell: Shell, size: int) -> Form:
    return (shell.container, shell.keys) if isinstance(shell, Keyed) else (shell, range(size))


def _are_alike(lists: Sequence[Any]) -> bool:
    """Tell whether these are groups with members of one type."""
    if not set(map(type, lists)) <= {PendingGroup, ValueGroup}:
        return False
    return len({x.member_type for x in lists}) == 1


def _packed(group: PendingGroup | ValueGroup) -> Sequence[object]:
    """Return a group as a list for `Results.packed`, which reads only its numbers and type."""
    result = PackedList(group.members)
    result.numbers, result.row_type = packed(result), group.member_type
    return result


def _alike(one: Form, other: Form) -> bool:
    """Tell whether two forms are the same, but for the order of keys."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return one == other or (one[0] is other[0] and set(one[1]) == set(other[1]))
    return one is other


def _show(form: Form, item: object) -> str:
    if form is Tensor:
        return "a tensor or number"
    if form is list:
        return "a list"
    if not isinstance(form, tuple):
        return "None" if item is None else f"a {type(item).__name__}"
    return f"a {type(item).__name__} of {len(form[1]) if type(form[1]) is range else form[1]}"


def _as_tensors(items: list[object], beside: Sequence[RowType], setting: Setting) -> list[Tensor]:
    """Turn the numbers among the items into tensors, in the others' dtype if they fit it."""
    dtypes = [x.dtype for x in (*beside, *items) if isinstance(x, Tensor | RowType)]
    if not dtypes:
        return list(setting.as_tensor(np.array(items)))
    dtype = reduce(torch.promote_types, dict.fromkeys(dtypes))
    if dtype.is_floating_point:
        setting = setting._replace(dtype=dtype)

    def convert(item: object) -> Tensor:
        if isinstance(item, Tensor):
            return item
        tensor: Tensor = setting.as_tensor(item)
        cast = tensor.to(dtype)
        return cast if dtype.is_floating_point or np.all(cast.tolist() == item) else tensor

    return list(map(convert, items))


def _grouped(members: Any, edges: Ints, offsets: Tensor) -> object:
    """Cut stacked members into lists at these edges. Tuples of members give tuples of `Ragged`."""
    if members is None:
        return None
    if isinstance(members, list):
        return [members[part] for part in slices(edges)]
    if parts := split(members):
        return join(parts[0], [_grouped(item, edges, offsets) for item in parts[1]])
    device = getattr(members, "offsets", members).device
    return Ragged(members, offsets if offsets.device == device else on_device(edges, device))
