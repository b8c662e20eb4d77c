"""Blocks that put others one after another, or side by side."""

from collections import OrderedDict
from collections.abc import ItemsView, Iterator
from itertools import pairwise
from typing import Any

from treefold._blocks.block import CONVERTERS, Block, convert_to_block
from treefold._blocks.compilable import Builder, Closure
from treefold._blocks.inference import split, tie
from treefold._blocks.inputs import InputTransform
from treefold._blocks.run import Run
from treefold._blocks.selection import GetItem
from treefold._blocks.trail import blame, subscript
from treefold._blocks.types import PY, VOID, TupleType


def pass_on(_: Run, x: Any) -> Any:
    return x


class Identity(Block):
    """Gives its input unchanged, whatever its type.

    Examples:
        >>> (td.Scalar() >> td.Identity()).eval(3, tolist=True)
        3.0
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name=name)

    def _infer(self) -> None:
        tie(self._in, self._out)

    def _compile(self, program: Builder) -> Closure:
        return pass_on


class Void(Block):
    """Discards its input, and gives nothing. What comes before it still records its metrics.

    Examples:
        >>> print((td.Scalar() >> td.Void()).eval(3))
        None
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__((), None, VOID, name)

    def _compile(self, program: Builder) -> Closure:
        return lambda run, x: None


def Pipe(*blocks: Any, name: str | None = None) -> Block:
    """Chain blocks so that each feeds the next, as `>>` does.

    Args:
        *blocks: The blocks, in order.

    Returns:
        A block from the input of the first to the output of the last; `Identity` if there are none.

    Raises:
        TypeError: A block does not take what the one before it gives.

    Examples:
        >>> td.Pipe(td.InputTransform(len), td.Scalar()).eval("abc", tolist=True)
        3.0
    """
    stages = list(map(convert_to_block, blocks))
    if len(stages) < 2:
        identity = Identity(name)
        return stages[0] if stages else identity
    return _Pipe(stages, name)


class _Pipe(Block):
    def __init__(self, parts: list[Block], name: str | None) -> None:
        self._parts = parts
        super().__init__(parts, name=name)
        # Flat, so that a long chain of `>>` does not run as deeply nested calls.
        self._children = [x for b in parts for x in (b._children if type(b) is _Pipe else [b])]

    def _infer(self) -> None:
        tie(self._parts[0]._in, self._in)
        for before, after in pairwise(self._parts):
            tie(before._out, after._in)
        tie(self._parts[-1]._out, self._out)

    def _compile(self, program: Builder) -> Closure:
        stages = [(i, program.closure(block)) for i, block in enumerate(self._children)]

        def pipe(run: Run, x: Any) -> Any:
            try:
                for index, stage in stages:  # noqa: B007
                    x = stage(run, x)
                return x
            except Exception as error:
                blame(error, self._children[index], path=_path(self._children[:index]))
                raise

        return pipe


def _path(stages: list[Block]) -> str:
    """How these led from a part of the example to a smaller one."""
    return "".join(
        subscript(x.key) if isinstance(x, GetItem) else f" -> {x._title()}"
        for x in stages
        if isinstance(x, GetItem | InputTransform) and x.input_type == PY
    )


def AllOf(*blocks: Any, name: str | None = None) -> Block:
    """Give the same input to several blocks.

    Args:
        *blocks: Blocks that take one type, or nothing.

    Returns:
        A block that gives a tuple of their results; `Void` if there are none.

    Examples:
        >>> td.AllOf(td.Vector(2), td.Length()).eval([5, 6], tolist=True)
        ([5.0, 6.0], 2.0)
    """
    return _AllOf(list(map(convert_to_block, blocks)), name=name) if blocks else Void(name)


class _AllOf(Block):
    def _infer(self) -> None:
        tie(self._in, *[x._in for x in self._children if x.input_type != VOID])
        split(self._out, [x._out for x in self._children])

    def _compile(self, program: Builder) -> Closure:
        children = [(block, program.closure(block)) for block in self._children]

        def all_of(run: Run, x: Any) -> Any:
            results = []
            try:
                for block, child in children:  # noqa: B007
                    results.append(child(run, x))
                return tuple(results)
            except Exception as error:
                blame(error, block)
                raise

        return all_of


def keyed_blocks(given: Any) -> list[tuple[Any, Block]]:
    """A dict, pairs or a tuple of blocks, as pairs of a key and a block."""
    given = list(given) if isinstance(given, Iterator | ItemsView) else given
    if isinstance(given, dict | tuple):
        pairs = given.items() if isinstance(given, dict) else enumerate(given)
    elif isinstance(given, list) and all(
        isinstance(x, list | tuple) and len(x) == 2 for x in given
    ):
        pairs = given  # type: ignore[assignment]
    else:
        raise TypeError(
            f"expected a dict, a tuple of blocks, or a list of (key, block), not {given!r:.80}"
        )
    return [(key, convert_to_block(block)) for key, block in pairs]


class Record(Block):
    """Applies a block to each field of a dict, list or tuple.

    The child with key `k` gets `x[k]`, and the record gives a tuple of their results. A plain
    dict's children are ordered by sorted key; the others keep their order. In a tuple of tensors,
    keys that are not integers stand for the items in order.

    Args:
        named_children: A dict, a list of `(key, block)`, or a tuple, whose keys are its positions.

    Raises:
        TypeError: `named_children` is none of these.
        RuntimeError: It was made from a plain dict, and its input has a tuple type.

    Examples:
        >>> block = td.Record({"b": td.Scalar(), "a": td.Vector(2)})
        >>> block.eval({"a": [1, 2], "b": 3}, tolist=True)
        ([1.0, 2.0], 3.0)
    """

    def __init__(self, named_children: Any, name: str | None = None) -> None:
        self._ordered = isinstance(named_children, OrderedDict) or not isinstance(
            named_children, dict
        )
        pairs = keyed_blocks(named_children)
        pairs = pairs if self._ordered else sorted(pairs, key=lambda pair: pair[0])
        self._keys = [key for key, _ in pairs]
        super().__init__([block for _, block in pairs], name=name)

    def _infer(self) -> None:
        inputs = [x._in for x in self._children]
        if isinstance(self.input_type, TupleType) and not self._ordered:
            self._in.refuse("a dict, since it was made from an unordered one", RuntimeError)
        if self.input_type:
            items = self._in.items(len(inputs))
            for port, place in zip(inputs, self._places(), strict=True):
                port.set(PY if self.input_type == PY else items[place], self._in.origin)
        elif inputs and all(port.type == PY for port in inputs):
            self._in.set(PY)
        elif inputs and self._ordered and self._places() == list(range(len(inputs))):
            split(self._in, inputs)
        split(self._out, [x._out for x in self._children])

    def _places(self) -> list[int]:
        """Where each child's input is in a tuple: at its key, or else in order."""
        by_key = all(isinstance(key, int) for key in self._keys)
        return self._keys if by_key else list(range(len(self._keys)))

    def _position(self, key: Any) -> int:
        if key not in self._keys:
            raise KeyError(f"{self._title()} has no key {key!r}, only {self._keys}")
        return self._keys.index(key)

    def _compile(self, program: Builder) -> Closure:
        on_python = self.input_type == PY
        keys = self._keys if on_python else self._places()
        children = list(zip(keys, map(program.closure, self._children), strict=True))

        def record(run: Run, x: Any) -> Any:
            results, missing = [], True
            try:
                for key, child in children:
                    missing = True
                    item, missing = x[key], False
                    results.append(child(run, item))
                return tuple(results)
            except Exception as error:
                if missing:
                    blame(error, self, path=subscript(key))
                else:
                    step, block = subscript(key), self._children[len(results)]
                    blame(error, block, self._title() + step, step * on_python)
                raise

        return record

    def _details(self) -> dict[str, Any]:
        return {"ordered": self._ordered}


CONVERTERS.append(lambda x: Record(x) if isinstance(x, dict | list | tuple) else None)
