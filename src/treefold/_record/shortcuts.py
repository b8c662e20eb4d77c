"""Record the calls that look like an earlier one, with code that is written for just those.

Once a signature has had a few calls, it gets a function that takes a call's arguments. That checks
each by identity, binds the call and returns its pending values. On any difference it hands the
arguments to the function before it, and in the end to the general path. For `cell((h, c), 7)`:

    def shortcut(args):
        example = builder.example
        if not (grad() is k0 and inference() is k1 and not autocast()): return miss(args)
        if len(args) != 2: return miss(args)
        x0, x1, = args
        if type(x0) is not tuple or len(x0) != 2: return miss(args)
        x2, x3, = x0
        if type(x2) is not Pending or x2.row_type is not k2 or ...: return miss(args)
        ...
        operands = x2.value, x3.value, add_integer(x1)
        ...  # `TapeBuilder.record`, written out

One for a torch function serves a whole family: it checks only ranks and dtypes, and finds the entry
by the call's sizes.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from treefold._ir.containers import join
from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import Container, Static, Structure, statics
from treefold._ops.arguments import Key, key_for, list_place, takes_empty_as_none
from treefold._ops.families import Family
from treefold._ops.surroundings import NONE, Surroundings
from treefold._ops.target import Marked
from treefold._record.builder import Entry, TapeBuilder, runaway
from treefold._record.pending import Pending
from treefold._record.pool import Pool
from treefold._torch.indexing import integer_axes
from treefold._torch.internals import (
    inside_autograd_function,
    quick_autocast_enabled,
    tracked_version,
    version,
)
from treefold._torch.mode import Mode
from treefold._tuning import thresholds

Shortcut = Callable[[tuple[Any, ...]], Any]
_MAX_ARGUMENTS, _MAX_CHAIN = 40, 6
INDEXING = frozenset([Tensor.__getitem__, Tensor.__setitem__])
_PLAIN = frozenset([int, str, bool, type(None), type(...), torch.dtype])
_NAMES = {
    "Pending": Pending,
    "grad": torch.is_grad_enabled,
    "inference": torch.is_inference_mode_enabled,
    "autocast": quick_autocast_enabled,
    "inside_function": inside_autograd_function,
    "version": tracked_version,
    "runaway": runaway,
}


class Lifted(NamedTuple):
    """What the shortcuts of torch calls need of the recorder."""

    add_case: Callable[[Family, tuple[Any, ...], Sequence[int]], Entry]
    add_data: dict[type, Callable[[Tensor], tuple[RowType, int] | None]]
    """By a real tensor's class, what makes a constant of it, unless it may be shared."""
    write_alone: Callable[[Entry, Sequence[int], Any], bool]


class Shortcuts(dict[Hashable, Shortcut]):
    """By operation or torch function. One returns None for a call that it does not know."""

    def __init__(self, builder: TapeBuilder) -> None:
        self.has_many_examples = False
        """If so, a call that comes once will come again."""
        self._builder, self._counts = builder, Counter[Hashable]()
        self._tables: dict[Hashable, dict[int, Shortcut]] = {}

    def note(self, operation: Marked, entry: Entry, args: tuple[Any, ...]) -> None:
        """Count a plain call without keywords that took the general path."""
        entry.calls += 1
        if _is_due(entry.calls, thresholds.shortcut_calls):
            code = _Code(self._builder.constants.setting.dtype, entry.signature.call_mode)
            code.operation = None if entry.signature.target.traced else operation
            if code.unpack("args", args, key_for(entry.signature.structure)[2:]):
                code.require_same(entry.signature.surroundings)
                if entry.signature.target.traced:
                    code.require_distinct()
                code.give(entry, self._builder.pool)
                self._add(operation._key, code, entry)

    def note_family(
        self, family: Family, entry: Entry, args: Any, kwargs: Any, lifted: Lifted
    ) -> None:
        """Count a torch call that is plain, returns its argument, or only writes to that.

        Its keywords join the shortcut's key, and their values come before the other arguments.
        """
        family.calls += 1
        if not _is_due(
            family.calls, 1 if self.has_many_examples else thresholds.shortcut_torch_calls
        ):
            return
        function, keywords = family.target.function, kwargs or {}
        code = _Code(self._builder.constants.setting.dtype, family.mode, lifted)
        code.require_same(family.surroundings)
        # A real tensor that is indexed by numbers gives a real view.
        code.takes_numbers = function not in INDEXING or type(args[0]) in (Pending, nn.Parameter)
        items = (*keywords.values(), *args)
        plain = all(x is None for x in statics(entry.signature.outcome.results))
        if plain and code.unpack("args", items, family.key[1][1:] + family.key[2:]):
            if function in INDEXING and type(args[1]) is int:  # or the general path raises
                code.require("-len(x0) <= x1 < len(x0)")
            for place, axis in integer_axes(args[1]) if function in INDEXING else ():
                code.require(f"-(size := args[0].shape[{axis}]) <= args[1][{place}] < size")
            code.find_entry(family)
            if entry.is_plain:
                code.give(entry, self._builder.pool)
            else:
                target = f"args[{len(keywords)}]"
                if entry.signature.outcome.overwrites:
                    code.require(f"{code.name(lifted.write_alone)}(entry, operands, {target})")
                code.lines.append(f"return {target}")
            weight = next((i for i, x in enumerate(items) if type(x) is nn.Parameter), None)
            key = (function, *keywords) if keywords else function
            self._add(key, code, entry, None if weight is None else (weight, id(items[weight])))

    def _add(self, key: Hashable, code: "_Code", entry: Entry, weight: Any = None) -> None:
        """Those for calls with a weight, of which a model may have hundreds, are in a table."""
        table: dict[Any, Shortcut] = self
        if weight:
            if (key, weight[0]) not in self._tables:
                own = self._tables[key, weight[0]] = {}
                self[key] = partial(_by_weight, own, weight[0], self.get(key, _unknown))
            table, key = self._tables[key, weight[0]], weight[1]
        if self._counts[id(table), key] < _MAX_CHAIN and not code.autocast:
            make = _compiled("\n  ".join(code.lines), len(code.constants))
            table[key] = make(self._builder, entry, table.get(key, _unknown), *code.constants)
            self._counts[id(table), key] += 1

    def forget(self) -> None:
        self.clear()
        self._counts.clear()
        self._tables.clear()


def _is_due(misses: int, first: int) -> bool:
    """At `first`, then ever more rarely: calls may differ in ways that a signature does not."""
    return misses in (first, 8 * first, 64 * first)


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join([*items, ''])})"


def _unknown(args: tuple[Any, ...]) -> None:
    return None


def _by_weight(
    table: dict[int, Shortcut], place: int, miss: Shortcut, args: tuple[Any, ...]
) -> Any:
    return (table.get(id(args[place]), miss) if place < len(args) else miss)(args)


@lru_cache(maxsize=512)
def _compiled(body: str, constants: int) -> Callable[..., Shortcut]:
    """The text depends only on the form of a call, and all else is bound to a name."""
    names = dict(_NAMES)
    exec(
        f"def make(builder, known, miss, {', '.join(f'k{i}' for i in range(constants))}):\n"
        " tape, refill, constants = builder.tape, builder.pool.refill, builder.constants\n"
        " table, all_operands, lengths = tape.table, tape.operands, tape.lengths\n"
        " add_integer, add_float = constants.add_integer, constants.add_float\n"
        f" def shortcut(args):\n  example = builder.example\n  {body}\n"
        " return shortcut",
        names,
    )
    return cast(Callable[..., Shortcut], names["make"])


class _Code:
    def __init__(self, floats: torch.dtype, mode: Mode, lifted: Lifted | None = None) -> None:
        self.lines: list[str] = []
        self.constants: list[Any] = []
        self._operands: list[str] = []
        self._types: list[str] = []
        self._numbers: list[str] = []
        self._lengths: list[str] = []
        self.operation: Marked | None = None
        """If it is `batched`, and so takes lists of any length."""
        self._lifted, self._floats, self._variables = lifted, floats, 0
        self.autocast, self.takes_numbers = mode.autocast, True
        self.require(
            f"grad() is {self.name(mode.grad)} and inference() is {self.name(mode.inference)}"
        )
        self.require("not autocast()" if mode.grad else "not (autocast() or inside_function())")

    def name(self, constant: Any) -> str:
        self.constants.append(constant)
        return f"k{len(self.constants) - 1}"

    def require(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return miss(args)")

    def unpack(self, source: str, items: Sequence[Any], keys: Sequence[Key]) -> bool:
        """Write the checks for a sequence's items. False if one is of a kind that has none."""
        names = [f"x{self._variables + i}" for i in range(len(items))]
        self._variables += len(items)
        self.require(f"len({source}) == {len(items)}")
        self.lines.append(f"[{', '.join(names)}] = {source}")
        return self._variables <= _MAX_ARGUMENTS and all(map(self._check, names, items, keys))

    def _check(self, x: str, item: Any, key: Key) -> bool:
        kind = type(item)
        if kind is Pending:
            self._require_own(x, "row_type.pattern" if self._lifted else "row_type", key)
            self._add(f"{x}.value", f"{x}.row_type")
        elif self._lifted and (add := self._lifted.add_data.get(kind)) and add(item):
            self.require(f"type({x}) is {self.name(kind)} and ({x} := {self.name(add)}({x}))")
            self.require(f"{x}[0].pattern is {self.name(key)}")
            self._add(f"{x}[1]", f"{x}[0]")
        elif kind is int and key is int:
            self.require(f"type({x}) is int and -2**52 < {x} < 2**52")
            self._numbers.append(x)
        elif kind is int and key is RowType((), torch.int64) and self.takes_numbers:
            self.require(f"type({x}) is int and -2**63 < {x} < 2**63")
            self._add(f"add_integer({x})", self.name(key))
        elif kind in (int, float) and key is RowType((), self._floats):
            self.require(f"type({x}) is {kind.__name__}")
            self._add(f"add_float(float({x}))", self.name(key))
        elif kind is list and self.operation:
            return self._check_list(x, key, self.operation)
        elif kind is tuple or (kind in (list, torch.Size) and self._lifted):
            self.require(f"type({x}) is {self.name(kind)}")
            return type(key) is tuple and self.unpack(x, item, key[1:])
        elif kind is slice and self._lifted:
            self.require(f"type({x}) is slice")
            self.lines.append(f"{x} = {x}.start, {x}.stop, {x}.step")
            return self.unpack(x, (item.start, item.stop, item.step), key[1:])
        elif (kind in _PLAIN or kind is float) and type(key) is Static:
            self.require(f"type({x}) is {self.name(kind)} and {x} == {self.name(item)}")
            if kind is float and not item:  # whose sign counts
                self.require(f"{x}.hex() == {self.name(item.hex())}")
        elif (
            kind is nn.Parameter
            and type(key) is Static
            and key.value is item
            and not item.is_inference()
        ):
            unchanged = f"version({x}) == {self.name(version(item))}"
            self.require(f"{x} is {self.name(item)} and {unchanged}")
        else:
            return False
        return True

    def _check_list(self, x: str, key: Key, operation: Marked) -> bool:
        """As `Arguments._list`, for pending values that are alone or in tuples."""
        if type(key) is Static:
            self.require(f"type({x}) is list and not {x}")
            return True
        slots = key[1:] if type(key) is tuple and key[0] is tuple else [key]
        if any(type(slot) is not Slot for slot in slots):
            return False
        place = self.name(list_place(operation, slots[0].list_index, self._floats))
        last, own = self.name(operation._last_lists), self.name((key, len(slots)))
        if_empty = "False" if takes_empty_as_none(operation) else f"{last}.get({place}) == {own}"
        self.require(f"type({x}) is list and ({x} or {if_empty})")
        members = [f"{x}_{i}" for i in range(len(slots))]
        self.lines += [*[f"{y}s = []" for y in members], f"for item in {x}:"]
        start = len(self.lines)
        if type(key) is tuple:
            self.require(f"type(item) is tuple and len(item) == {len(slots)}")
        self.lines.append(f"{_tuple(members) if type(key) is tuple else members[0]} = item")
        for y, slot in zip(members, slots, strict=True):
            self._require_own(y, "row_type", slot.type)
            self.lines.append(f"{y}s.append({y}.value)")
            self._operands.append(f"*{y}s")
            self._lengths.append(f"len({x})")
        self.lines[start:] = [f" {line}" for line in self.lines[start:]]
        self.lines.append(f"{last}[{place}] = {own}")
        return True

    def _require_own(self, x: str, attribute: str, type: RowType) -> None:
        own = f"{x}.{attribute} is {self.name(type)} and {x}.example is example"
        self.require(f"type({x}) is Pending and {own}")

    def _add(self, operand: str, type: str) -> None:
        self._operands.append(operand)
        self._types.append(type)

    def require_same(self, surroundings: Surroundings) -> None:
        if surroundings.settings:
            self.require(f"{self.name(surroundings.hold)}()")
        elif surroundings is not NONE:
            self.require(f"{self.name(surroundings.surely_hold)}()")

    def require_distinct(self) -> None:
        if len(self._operands) > 1:
            self.require(f"len({{{', '.join(self._operands)}}}) == {len(self._operands)}")

    def find_entry(self, family: Family) -> None:
        assert self._lifted is not None
        details = _tuple(self._types + self._numbers)
        self.lines.append(f"operands, details = {_tuple(self._operands)}, {details}")
        add = f"{self.name(self._lifted.add_case)}({self.name(family)}, details, operands)"
        self.lines.append(f"entry = {self.name(family.entries)}.get(details) or {add}")
        self.require("entry.like is known.like")  # or else its results may have another form

    def give(self, entry: Entry, pool: Pool) -> None:
        """`TapeBuilder.record`, written out: three calls of Python would double the cost."""
        results = [f"y{i}" for i in range(len(entry.types))]
        count = "len(operands)" if self._lengths else len(self._operands)
        number = "entry.number" if self._lifted else self.name(entry.number)
        self.lines += [
            "" if self._lifted else f"operands = {_tuple(self._operands)}",
            "example.calls += 1",
            "if example.calls > builder.max_calls: raise runaway(builder.max_calls)",
            f"value = tape.values; tape.values = value + {len(results)}",
            f"row = {number}, example.index, value, len(all_operands), {count}, len(lengths)",
            "table.extend(row); all_operands.extend(operands)",
            f"lengths.extend({_tuple(self._lengths)})" if self._lengths else "",
        ]
        for place, (y, type) in enumerate(zip(results, entry.types, strict=True)):
            if self._lifted:
                own, free = "own", "free"
                self.lines.append(f"own = entry.types[{place}]")
                self.lines.append(f"free = {self.name(pool.free)}[own.proxy]")
            else:
                own, free = self.name(type), self.name(pool.free[type.proxy])
            self.lines += [
                f"{y} = {free}.pop() if {free} else refill({own}.proxy)",
                f"{y}.example = example; {y}.row_type = {own}; {y}.value = value + {place}",
            ]
        self.lines.append(f"return {self._result(entry.signature.outcome.results, iter(results))}")

    def _result(self, structure: Structure, results: Iterator[str]) -> str:
        if isinstance(structure, Container):
            items = _tuple([self._result(x, results) for x in structure.items])
            is_tuple = structure.kind is tuple
            return items if is_tuple else f"{self.name(partial(join, structure.kind))}({items})"
        return next(results) if isinstance(structure, Slot) else self.name(structure.value)
