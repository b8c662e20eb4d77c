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
        value = bind(entry, (x2.value, x3.value, add_integer(x1)), ())
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, cast

import torch
from torch import nn

from treefold._ir.containers import join
from treefold._ir.signature import RowType, Slot
from treefold._ir.structure import Container, Static, Structure
from treefold._ops.arguments import Key, key_for
from treefold._record.builder import Entry, TapeBuilder
from treefold._record.pending import Pending
from treefold._record.pool import Pool
from treefold._torch.internals import any_autocast_enabled, tracked_version, version

Shortcut = Callable[[tuple[Any, ...]], Any]
_AFTER_CALLS = 16  # one that is used less would not repay writing it
_MAX_ARGUMENTS, _MAX_CHAIN = 24, 4
_PLAIN = frozenset([int, str, bool, type(None), torch.dtype])
_NAMES = {
    "Pending": Pending,
    "grad": torch.is_grad_enabled,
    "inference": torch.is_inference_mode_enabled,
    "autocast": any_autocast_enabled,
    "version": tracked_version,
}


class Shortcuts(dict[Hashable, Shortcut]):
    """By operation or torch function. One returns None for a call that it does not know."""

    def __init__(self, builder: TapeBuilder) -> None:
        self._builder, self._counts = builder, Counter[Hashable]()

    def note(self, key: Hashable, entry: Entry, args: tuple[Any, ...]) -> None:
        """Count a usual call without keywords that took the general path."""
        entry.calls += 1
        if entry.calls == _AFTER_CALLS:
            self._add(key, entry, args)

    def _add(self, key: Hashable, entry: Entry, args: tuple[Any, ...]) -> None:
        signature, builder = entry.signature, self._builder
        grad, inference, autocast = signature.call_mode
        if autocast or self._counts[key] >= _MAX_CHAIN:
            return
        code = _Code(signature.target.lifted, builder.constants.setting.dtype)
        code.require(f"grad() is {code.name(grad)} and inference() is {code.name(inference)}")
        code.require("not autocast()")
        if code.unpack("args", args, key_for(signature.structure)[2:]):
            code.give(entry, builder.pool)
            make = _compiled("\n  ".join(code.lines), len(code.constants))
            self[key] = make(builder, entry, self.get(key, _unknown), *code.constants)
            self._counts[key] += 1

    def forget(self) -> None:
        self.clear()
        self._counts.clear()


def _unknown(args: tuple[Any, ...]) -> None:
    return None


@lru_cache(maxsize=256)
def _compiled(body: str, constants: int) -> Callable[..., Shortcut]:
    """The text depends only on the form of a call, and all else is bound to a name."""
    names = dict(_NAMES)
    exec(
        f"def make(builder, entry, miss, {', '.join(f'k{i}' for i in range(constants))}):\n"
        " bind, refill, constants = builder.bind, builder.pool.refill, builder.constants\n"
        " add_integer, add_float = constants.add_integer, constants.add_float\n"
        f" def shortcut(args):\n  example = builder.example\n  {body}\n"
        " return shortcut",
        names,
    )
    return cast(Callable[..., Shortcut], names["make"])


class _Code:
    def __init__(self, is_torch_call: bool, floats: torch.dtype) -> None:
        self.lines: list[str] = []
        self.constants: list[Any] = []
        self._operands: list[str] = []
        self._is_torch_call, self._floats, self._variables = is_torch_call, floats, 0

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
            own = f"{x}.row_type is {self.name(key)} and {x}.example is example"
            self.require(f"type({x}) is Pending and {own}")
            self._operands.append(f"{x}.value")
        elif kind is int and key is RowType((), torch.int64):
            self.require(f"type({x}) is int and -2**63 < {x} < 2**63")
            self._operands.append(f"add_integer({x})")
        elif kind in (int, float) and key is RowType((), self._floats):
            self.require(f"type({x}) is {kind.__name__}")
            self._operands.append(f"add_float(float({x}))")
        elif kind is tuple or (kind is list and self._is_torch_call):
            self.require(f"type({x}) is {kind.__name__}")
            return self.unpack(x, item, key[1:])
        elif kind in _PLAIN and type(key) is Static:
            self.require(f"type({x}) is {self.name(kind)} and {x} == {self.name(item)}")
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

    def give(self, entry: Entry, pool: Pool) -> None:
        results = [f"y{i}" for i in range(len(entry.types))]
        self.lines.append(f"value = bind(entry, ({', '.join(self._operands)},), ())")
        for place, (y, type) in enumerate(zip(results, entry.types, strict=True)):
            free = self.name(pool.free[type.stand_in])
            self.lines.append(
                f"{y} = {free}.pop() if {free} else refill({self.name(type.stand_in)})"
            )
            self.lines.append(f"{y}.row_type = {self.name(type)}")
            self.lines.append(f"{y}.example = example; {y}.value = value + {place}")
        self.lines.append(f"return {self._result(entry.signature.outcome.results, iter(results))}")

    def _result(self, structure: Structure, results: Iterator[str]) -> str:
        if isinstance(structure, Container):
            items = f"({''.join(f'{self._result(x, results)}, ' for x in structure.items)})"
            is_tuple = structure.kind is tuple
            return items if is_tuple else f"{self.name(partial(join, structure.kind))}({items})"
        return next(results) if isinstance(structure, Slot) else self.name(structure.value)
