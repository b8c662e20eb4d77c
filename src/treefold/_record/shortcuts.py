"""Record the calls that look like an earlier one, with code that is written for just those.

Once a signature has had a few calls, it gets a function that takes a call's arguments. That checks
each by identity, binds the call and returns its pending values. On any difference it hands the
arguments to the function before it, and in the end to the general path. For `cell((h, c), 7)`:

    def shortcut(args):
        example = builder.example
        if not (grad() is k0 and inference() is k1 and not autocast()): return miss(args)
        if modes() != builder.dispatch_modes or ...: return miss(args)
        if len(args) != 2: return miss(args)
        x0, x1, = args
        if type(x0) is not tuple or len(x0) != 2: return miss(args)
        x2, x3, = x0
        if type(x2) is not Pending or x2.row_type is not k2 or ...: return miss(args)
        ...
        operands = x2._value, x3._value, add_integer(x1)
        ...  # `TapeBuilder.record`, written out

One for a torch function serves a whole kind: it checks only ranks and dtypes, and finds the
signature by the call's sizes.
"""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from treefold._ir.containers import join
from treefold._ir.pattern import ANY_INT, Details
from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import Container, Static, Structure, items_of, statics
from treefold._ir.tape import Operands
from treefold._ops.kind import NO_GUARD, CallKind, Guard, Recorded
from treefold._ops.splitter import list_place, takes_empty_as_none
from treefold._ops.target import Marked
from treefold._ops.traced import TracedKind
from treefold._record.builder import TapeBuilder, runaway
from treefold._record.pending import Pending
from treefold._torch.calls import Args, Kwargs
from treefold._torch.indexing import integer_axes
from treefold._torch.internals import (
    dispatch_mode_count,
    inside_autograd_function,
    quick_autocast_enabled,
    tracked_version,
    version,
)
from treefold._torch.mode import Mode
from treefold._tuning import thresholds

Shortcut = Callable[[Args], Any]
DataAdders = dict[type, Callable[[Tensor], tuple[RowType, int] | None]]
_MAX_ARGUMENTS, _MAX_CHAIN = 40, 6
INDEXING = frozenset([Tensor.__getitem__, Tensor.__setitem__])
_PLAIN = frozenset([int, str, bool, type(None), type(...), torch.dtype])
_NAMES = {
    "__name__": __name__,  # so that the code counts as treefold's own
    "Pending": Pending,
    "grad": torch.is_grad_enabled,
    "inference": torch.is_inference_mode_enabled,
    "autocast": quick_autocast_enabled,
    "modes": dispatch_mode_count,
    "dtype": torch.get_default_dtype,
    "inside_function": inside_autograd_function,
    "version": tracked_version,
    "runaway": runaway,
}


class TorchHooks(NamedTuple):
    """What the shortcuts of torch calls need of the recorder."""

    add_signature: Callable[[TracedKind, Details, Operands], Recorded | None]
    add_data: DataAdders
    """By a real tensor's class, what makes a constant of it, unless it may be shared."""
    write_alone: Callable[[Recorded, Operands, object], bool]


class Shortcuts(dict[Hashable, Shortcut]):
    """Maps an operation or torch function to its shortcut, which returns None on a miss."""

    def __init__(self, builder: TapeBuilder) -> None:
        self.has_many_examples = False
        """Whether the batch is so large that a call which comes once will come again."""
        self.add_data: Callable[[Tensor], tuple[RowType, int] | None] | None = None
        """Makes a constant of a real tensor for a traced call, unless it may be shared."""
        self._builder, self._counts = builder, Counter[Hashable]()
        self._misses: dict[Hashable, int] = {}
        self._tables: dict[Hashable, dict[Hashable, Shortcut]] = {}

    def note(
        self, key: Hashable, signature: Recorded, args: Args, operation: Marked | None = None
    ) -> None:
        """Count a plain call without keywords that took the general path.

        The `operation` is given if it is marked with `td.batched`.
        """
        kind = signature.kind
        is_dear = kind.target.is_traced and self.has_many_examples  # on the general path
        if self._is_due(signature, min(thresholds.shortcut_calls, 3 if is_dear else sys.maxsize)):
            code = _Code(self._builder, kind.mode)
            code.operation, code.add_data = operation, None if operation else self.add_data
            if code.unpack("args", args, items_of(signature.structure)[1:]):
                code.require_same(kind.guard)
                if kind.target.is_traced:
                    code.require_distinct()
                code.give(signature)
                self._add(key, code, signature)

    def note_torch_call(
        self, signature: Recorded, args: Args, kwargs: Kwargs, hooks: TorchHooks
    ) -> None:
        """Count a torch call that is plain, returns its argument, or only writes to that.

        Its keywords join the shortcut's key, and their values come before the other arguments.
        """
        kind = signature.kind
        if not self._is_due(kind, 1 if self.has_many_examples else thresholds.shortcut_torch_calls):
            return
        function, keywords = kind.target.function, kwargs or {}
        code = _Code(self._builder, kind.mode, hooks)
        code.require_same(kind.guard)
        # A real tensor that is indexed by numbers gives a real view.
        code.takes_numbers = function not in INDEXING or type(args[0]) in (Pending, nn.Parameter)
        items, (of_keywords, *of_args) = (*keywords.values(), *args), items_of(kind.pattern)
        plain = all(x is None for x in statics(signature.outcome.results))
        if plain and code.unpack("args", items, (*items_of(of_keywords), *of_args)):
            if function in INDEXING and type(args[1]) is int:  # or the general path raises
                code.require("-len(x0) <= x1 < len(x0)")
            for place, axis in integer_axes(args[1]) if function in INDEXING else ():
                code.require(f"-(size := args[0].shape[{axis}]) <= args[1][{place}] < size")
            code.find_signature(kind)
            if signature.is_plain:
                code.give(signature)
            else:
                target = f"args[{len(keywords)}]"
                if signature.outcome.overwrites:
                    code.require(f"{code.name(hooks.write_alone)}(signature, operands, {target})")
                code.lines.append(f"return {target}")
            key = (function, *keywords) if keywords else function
            self._add(key, code, signature, items)

    def _is_due(self, missed: Hashable, first: int) -> bool:
        """Count a miss. A shortcut is due at `first`, and then ever more rarely.

        Calls may differ in ways that a signature does not, and then need several.
        """
        misses = self._misses[missed] = self._misses.get(missed, 0) + 1
        return misses in (first, 8 * first, 64 * first)

    def _add(self, key: Hashable, code: "_Code", signature: Recorded, items: Args = ()) -> None:
        """Compile a shortcut, and put it before the others of its key.

        A model may have hundreds of weights, so the first among the `items` picks its own chain.
        """
        table: dict[Hashable, Shortcut] = self
        place = next((i for i, x in enumerate(items) if type(x) is nn.Parameter), None)
        if place is not None:
            if (key, place) not in self._tables:
                own = self._tables[key, place] = {}
                self[key] = partial(_by_weight, own, place, self.get(key, _unknown))
            table, key = self._tables[key, place], id(items[place])
        if self._counts[id(table), key] < _MAX_CHAIN and not code.autocast:
            make = _compiled("\n  ".join(code.lines), len(code.constants))
            table[key] = make(self._builder, signature, table.get(key, _unknown), *code.constants)
            self._counts[id(table), key] += 1

    def forget(self) -> None:
        for known in (self, self._counts, self._tables, self._misses):
            known.clear()


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join([*items, ''])})"


def _unknown(args: Args) -> None:
    return None


def _by_weight(table: dict[Hashable, Shortcut], place: int, miss: Shortcut, args: Args) -> object:
    return (table.get(id(args[place]), miss) if place < len(args) else miss)(args)


@lru_cache(maxsize=512)
def _compiled(body: str, constants: int) -> Callable[..., Shortcut]:
    """Compile a shortcut's maker. Its text depends only on a call's form, and so recurs."""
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
    """The source of one shortcut, as it is written. It has `hooks` if it is for a torch call."""

    def __init__(self, builder: TapeBuilder, mode: Mode, hooks: TorchHooks | None = None) -> None:
        self.lines: list[str] = []
        self.constants: list[object] = []
        self._operands: list[str] = []
        self._types: list[str] = []
        self._numbers: list[str] = []
        self._lengths: list[str] = []
        self.operation: Marked | None = None
        """The operation, if it is `batched` and so takes lists of any length."""
        self.add_data: Callable[[Tensor], tuple[RowType, int] | None] | None = None
        self._hooks, self._variables = hooks, 0
        self._pool, self._floats = builder.pool, builder.constants.setting.dtype
        self.autocast, self.takes_numbers = mode.autocast, True
        grad, inference = self.name(mode.grad), self.name(mode.inference)
        self.require(f"grad() is {grad} and inference() is {inference}")
        self.require("modes() == builder.dispatch_modes and dtype() is builder.default_dtype")
        self.require("not autocast()" if mode.grad else "not (autocast() or inside_function())")

    def name(self, constant: object) -> str:
        """Return the name by which the code refers to an object."""
        self.constants.append(constant)
        return f"k{len(self.constants) - 1}"

    def require(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return miss(args)")

    def unpack(self, source: str, items: Args, parts: Sequence[Structure]) -> bool:
        """Write the checks for a sequence's items. Tell whether each of them can be checked."""
        names = [f"x{self._variables + i}" for i in range(len(items))]
        self._variables += len(items)
        self.require(f"len({source}) == {len(items)}")
        self.lines.append(f"[{', '.join(names)}] = {source}")
        return self._variables <= _MAX_ARGUMENTS and all(map(self._check, names, items, parts))

    def _check(self, x: str, item: Any, part: Structure) -> bool:
        """Write the checks for one argument, as the splitter's `part` for it says."""
        cls, own = type(item), part.type if type(part) is Slot else None
        is_itself = type(part) is Static and part.value is item
        if cls is Pending:
            self._require_own(x, "row_type.pattern" if self._hooks else "row_type", own)
            self._add(f"{x}._value", f"{x}.row_type")
        elif self._hooks and (add := self._hooks.add_data.get(cls)) and add(item):
            self.require(f"type({x}) is {self.name(cls)} and ({x} := {self.name(add)}({x}))")
            self.require(f"{x}[0].pattern is {self.name(own)}")
            self._add(f"{x}[1]", f"{x}[0]")
        elif cls is Tensor and own and self.add_data:
            self.require(f"type({x}) is {self.name(cls)} and not vars({x})")
            self.require(f"({x} := {self.name(self.add_data)}({x})) and {x}[0] is {self.name(own)}")
            self._add(f"{x}[1]", f"{x}[0]")
        elif cls is int and part is ANY_INT:
            self.require(f"type({x}) is int and -2**52 < {x} < 2**52")
            self._numbers.append(x)
        elif cls is int and own is RowType((), torch.int64) and self.takes_numbers:
            self.require(f"type({x}) is int and -2**63 < {x} < 2**63")
            self._add(f"add_integer({x})", self.name(own))
        elif cls in (int, float) and own is RowType((), self._floats):
            self.require(f"type({x}) is {cls.__name__}")
            self._add(f"add_float(float({x}))", self.name(own))
        elif cls is list and self.operation:
            return self._check_list(x, part, self.operation)
        elif cls is tuple or (cls in (list, torch.Size) and self._hooks):
            self.require(f"type({x}) is {self.name(cls)}")
            return type(part) is Container and self.unpack(x, item, part.items)
        elif cls is slice and self._hooks:
            self.require(f"type({x}) is slice")
            self.lines.append(f"{x} = {x}.start, {x}.stop, {x}.step")
            return self.unpack(x, (item.start, item.stop, item.step), items_of(part))
        elif (cls in _PLAIN or cls is float) and type(part) is Static:
            self.require(f"type({x}) is {self.name(cls)} and {x} == {self.name(item)}")
            if cls is float and not item:  # whose sign counts
                self.require(f"{x}.hex() == {self.name(item.hex())}")
        elif isinstance(item, nn.Module) and is_itself and not (self._hooks or self.operation):
            self.require(f"{x} is {self.name(item)}")
        elif cls is nn.Parameter and is_itself and not item.is_inference():
            unchanged = f"version({x}) == {self.name(version(item))}"
            self.require(f"{x} is {self.name(item)} and {unchanged}")
        else:
            return False
        return True

    def _check_list(self, x: str, part: Structure, operation: Marked) -> bool:
        """Write the checks for a list of pending values that are alone or in tuples."""
        if type(part) is Static:
            self.require(f"type({x}) is list and not {x}")
            return True
        has_tuples = type(part) is Container and part.shell is tuple
        members_parts = items_of(part) if has_tuples else [part]
        if len(slots := [y for y in members_parts if type(y) is Slot]) < len(members_parts):
            return False
        place = self.name(list_place(operation, slots[0].list_index, self._floats))
        last, own = self.name(operation._last_lists), self.name((part, len(slots)))
        if_empty = "False" if takes_empty_as_none(operation) else f"{last}.get({place}) == {own}"
        self.require(f"type({x}) is list and ({x} or {if_empty})")
        members = [f"{x}_{i}" for i in range(len(slots))]
        self.lines += [*[f"{y}s = []" for y in members], f"for item in {x}:"]
        start = len(self.lines)
        if has_tuples:
            self.require(f"type(item) is tuple and len(item) == {len(slots)}")
        self.lines.append(f"{_tuple(members) if has_tuples else members[0]} = item")
        for y, slot in zip(members, slots, strict=True):
            self._require_own(y, "row_type", slot.type)
            self.lines.append(f"{y}s.append({y}._value)")
            self._operands.append(f"*{y}s")
            self._lengths.append(f"len({x})")
        self.lines[start:] = [f" {line}" for line in self.lines[start:]]
        self.lines.append(f"{last}[{place}] = {own}")
        return True

    def _require_own(self, x: str, attribute: str, type: RowType | None) -> None:
        own = f"{x}.{attribute} is {self.name(type)} and {x}.example is example"
        self.require(f"type({x}) is Pending and {own}")

    def _add(self, operand: str, type: str) -> None:
        self._operands.append(operand)
        self._types.append(type)

    def require_same(self, guard: Guard) -> None:
        """Write the check that a guard still holds."""
        if guard.settings:
            self.require(f"{self.name(guard.holds)}()")
        elif guard is not NO_GUARD:
            self.require(f"{self.name(guard.surely_holds)}()")

    def require_distinct(self) -> None:
        """Write the check that no value is passed twice, which a trace may depend on."""
        if len(self._operands) > 1:
            self.require(f"len({{{', '.join(self._operands)}}}) == {len(self._operands)}")

    def find_signature(self, kind: CallKind) -> None:
        """Write the code that finds a torch call's signature by its sizes."""
        assert self._hooks is not None
        details = _tuple(self._types + self._numbers)
        self.lines.append(f"operands, details = {_tuple(self._operands)}, {details}")
        add = f"{self.name(self._hooks.add_signature)}({self.name(kind)}, details, operands)"
        self.lines.append(f"signature = {self.name(kind.signatures)}.get(details) or {add}")
        self.require("signature.form is known.form")  # or else its results may have another form

    def give(self, signature: Recorded) -> None:
        """Write out `TapeBuilder.record`, since three calls of Python would double the cost."""
        results = [f"y{i}" for i in range(len(signature.types))]
        count = "len(operands)" if self._lengths else len(self._operands)
        number = "signature.number" if self._hooks else self.name(signature.number)
        self.lines += [
            "" if self._hooks else f"operands = {_tuple(self._operands)}",
            "example.calls += 1",
            "if example.calls > builder.max_calls: raise runaway(builder.max_calls)",
            f"value = tape.values; tape.values = value + {len(results)}",
            f"row = {number}, example.index, value, len(all_operands), {count}, len(lengths)",
            "table.extend(row); all_operands.extend(operands)",
            f"lengths.extend({_tuple(self._lengths)})" if self._lengths else "",
        ]
        for place, (y, type) in enumerate(zip(results, signature.types, strict=True)):
            if self._hooks:
                own, free = "own", "free"
                self.lines.append(f"own = signature.types[{place}]")
                self.lines.append(f"free = {self.name(self._pool.free)}[own.proxy]")
            else:
                own, free = self.name(type), self.name(self._pool.free[type.proxy])
            self.lines += [
                f"{y} = {free}.pop() if {free} else refill({own}.proxy)",
                f"{y}.example = example; {y}.row_type = {own}; {y}._value = value + {place}",
            ]
        self.lines.append(f"return {self._result(signature.outcome.results, iter(results))}")

    def _result(self, structure: Structure, results: Iterator[str]) -> str:
        """Return source that builds a call's result from the pending values named in `results`."""
        if isinstance(structure, Container):
            items = _tuple([self._result(x, results) for x in structure.items])
            is_tuple = structure.shell is tuple
            return items if is_tuple else f"{self.name(partial(join, structure.shell))}({items})"
        return next(results) if isinstance(structure, Slot) else self.name(structure.value)
