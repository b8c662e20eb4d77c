"""Blocks that are wired by hand into an acyclic graph."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from treefold._blocks.block import Block, Source, convert_to_block
from treefold._blocks.combinators import Identity
from treefold._blocks.compilable import Builder, Closure, Compilable
from treefold._blocks.inference import on_failure, tie, transaction
from treefold._blocks.run import Run
from treefold._blocks.trail import blame
from treefold._blocks.types import PY, VOID, ResultType, TupleType
from treefold.graph._core.graph import pushed


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.open: list[Composition] = []


_scopes = _Scopes()


def current_composition() -> "Composition":
    if not _scopes.open:
        raise AssertionError("reads and slices work only inside `with composition.scope():`")
    return _scopes.open[-1]


class _Terminal(Identity):
    """The input or output of a composition, seen from inside."""


class Composition(Block):
    """A graph of blocks, wired by hand between the terminals `input` and `output`.

    It passes its input to what reads `input`, and gives what `output` reads. Wire it with
    `connect`, or inside `scope` with `block.reads`. `block[i]` is an item of a block's output.

    Args:
        children: Blocks to include from the start. Wiring a block includes it too.

    Examples:
        >>> square = td.Composition()
        >>> with square.scope():
        ...     x = td.Scalar().reads(square.input)
        ...     _ = square.output.reads(td.Function(lambda a, b: a * b).reads(x, x))
        >>> square.eval(3, tolist=True)
        9.0
    """

    def __init__(self, children: Iterable[Any] | None = None, name: str | None = None) -> None:
        self.input, self.output = _Terminal("input"), _Terminal("output")
        self._sources: dict[Block, list[Source]] = {}
        given = dict.fromkeys(map(convert_to_block, children or ()))
        super().__init__([self.input, self.output, *given], name=name)

    def scope(self) -> AbstractContextManager["Composition"]:
        """Inside it, `block.reads(...)` connects in this composition."""
        return pushed(_scopes.open, self)

    def connect(self, a: Any, b: Any) -> None:
        """Feed a block from one source, or from several as a tuple.

        Args:
            a: A block or an item of one, or a list or tuple of those.
            b: The block to feed.

        Raises:
            ValueError: `b` is fed already, the wire would close a cycle, or it misuses a terminal.
        """
        given, b = a if isinstance(a, list | tuple) else [a], convert_to_block(b)
        sources = [x if isinstance(x, Source) else Source(convert_to_block(x)) for x in given]
        blocks = [source.block for source in sources]
        if b is self.input or self.output in blocks:
            raise ValueError("a composition's input can only be read, and its output only written")
        if any(type(x) is _Terminal and x not in self._children[:2] for x in (*blocks, b)):
            raise ValueError("this is a terminal of another composition")
        if b in self._sources:
            raise ValueError(
                f"the input of {b._title()}, made at {b._made_at}, is connected already"
            )
        if b in self._order(blocks):
            raise ValueError(f"{b._title()}, made at {b._made_at}, would be part of a cycle")
        new = [x for x in dict.fromkeys([*blocks, b]) if x not in self._children]
        with transaction():
            on_failure(
                partial(vars(self).update, _sources={**self._sources}, _children=self._children[:])
            )
            self._sources[b] = sources
            self._children += new
            self._listen(*new)
        Compilable._wirings += 1

    def _order(self, roots: Iterable[Block]) -> Iterator[Block]:
        """These and what they depend on, depth first, with sources before their readers."""
        seen, stack = set(), [(block, False) for block in roots][::-1]
        while stack:
            block, ready = stack.pop()
            if ready:
                yield block
            elif block not in seen:
                seen.add(block)
                sources = self._sources.get(block, [])
                stack += [(block, True), *[(x.block, False) for x in reversed(sources)]]

    def _unread(self) -> list[Block]:
        read = {source.block for sources in self._sources.values() for source in sources}
        return [block for block in self._children[2:] if block not in read]

    def _infer(self) -> None:
        tie(self._in, self.input._in)
        tie(self.output._out, self._out)
        for block, sources in self._sources.items():
            types = list(map(_type_of, sources))
            if all(types):
                origin = sources[0].block._out.origin if len(sources) == 1 else self._in
                wired = VOID if not types else types[0] if len(types) == 1 else tuple(types)
                block._in.set(wired, origin if len(sources) == 1 else None)
            elif block.input_type:
                items = [block.input_type] if len(sources) == 1 else block._in.items(len(sources))
                for source, item in zip(sources, items, strict=True):
                    if not source.path:
                        source.block._out.set(item, block._in.origin)

    def _prepare(self) -> None:
        if self.output not in self._sources and self._out.type != VOID:
            raise TypeError(
                f"nothing is wired to the output of the Composition made at {self._made_at}"
            )
        for block in self._children[2:]:
            if block not in self._sources:
                if block.input_type not in (None, VOID):
                    block._in.refuse("nothing, since nothing is wired to it")
                block._in.set(VOID)

    def _compile(self, program: Builder) -> Closure:
        for block in self._unread():
            if block.output_type != VOID:
                block._out.refuse("nothing, since nothing reads it")
        order = [x for x in self._order([self.output, *self._unread()]) if x is not self.input]
        places = {block: place for place, block in enumerate([self.input, *order])}
        stages = [
            (program.closure(x), [(places[s.block], s.path) for s in self._sources.get(x, [])])
            for x in order
        ]
        output = places[self.output]

        def composition(run: Run, x: Any) -> Any:
            values = [x]
            try:
                for stage, sources in stages:
                    given = [
                        _item(values[at], path) if path else values[at] for at, path in sources
                    ]
                    values.append(stage(run, given[0] if len(given) == 1 else tuple(given) or None))
                return values[output]
            except Exception as error:
                blame(error, order[len(values) - 1], self._title())
                raise

        return composition


def _type_of(source: Source) -> ResultType | None:
    found = source.block._out.type
    for key in source.path:
        if found and found != PY:
            if not isinstance(found, TupleType):
                source.block._out.refuse(f"a tuple, since its item {key!r} is read")
            found = found[key]
    return found


def _item(value: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        value = value[key]
    return value
