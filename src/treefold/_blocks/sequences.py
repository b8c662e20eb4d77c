"""Blocks that walk over a sequence."""

from typing import Any, ClassVar

import torch

from treefold._blocks.block import Block, convert_to_block
from treefold._blocks.combinators import Pipe
from treefold._blocks.compilable import Builder, Closure
from treefold._blocks.functions import BatchFunction
from treefold._blocks.inference import tie
from treefold._blocks.run import Run
from treefold._blocks.selection import Zip
from treefold._blocks.tensors import Zeros, require_zeros, zeros
from treefold._blocks.trail import blame
from treefold._blocks.types import (
    PY,
    VOID,
    BroadcastSequenceType,
    Endless,
    SequenceType,
    TensorType,
)
from treefold._ragged.ragged import Ragged


def _blame_element(error: Exception, walker: Block, index: int) -> None:
    step = f"[{index}]"
    blame(error, walker._children[0], walker._title() + step, step * (walker.input_type == PY))


def _elements(x: Any) -> Any:
    if type(x) is Endless:
        raise TypeError("a broadcast sequence has no end; zip it with one that has")
    return iter(x)


class Map(Block):
    """Applies a block to each element of a sequence, a uniform tuple or a Python iterable.

    It gives the sequence of the results.

    Args:
        elem_block: The block for one element.

    Examples:
        >>> td.Map(td.Scalar()).eval([1, 2, 3], tolist=True)
        [1.0, 2.0, 3.0]
    """

    def __init__(self, elem_block: Any, name: str | None = None) -> None:
        self.element_block = convert_to_block(elem_block)
        super().__init__([self.element_block], name=name)

    def _infer(self) -> None:
        each = self.element_block
        if self.input_type:
            each._in.set(self._in.element(endless=True), self._in.origin)
        if self._out.type:
            if self._out.type != PY and not isinstance(self._out.type, SequenceType):
                self._out.refuse("a sequence")
            each._out.set(self._out.element(endless=True), self._out.origin)
        if self.input_type or each.input_type == PY:
            self._give()

    def _assume(self) -> None:
        if not self._out.type:
            self._give()

    def _give(self) -> None:
        endless = isinstance(self.input_type, BroadcastSequenceType)
        if element := self.element_block._out.type:
            self._out.set((BroadcastSequenceType if endless else SequenceType)(element))

    def _compile(self, program: Builder) -> Closure:
        each = program.closure(self.element_block)
        endless = type(self.output_type) is not SequenceType

        def mapped(run: Run, x: Any) -> Any:
            if type(x) is Endless:
                if not endless:
                    raise TypeError("a broadcast Python object has no end; zip it first")
                return Endless(each(run, next(x)))
            results, elements = [], iter(x)
            try:
                for element in elements:
                    results.append(each(run, element))
                return results
            except Exception as error:
                _blame_element(error, self, len(results))
                raise

        return mapped

    def _details(self) -> dict[str, Any]:
        return {"element_block": self.element_block}


def ZipWith(elem_block: Any, name: str | None = None) -> Block:
    """Apply a block to the elements of several sequences, side by side.

    Args:
        elem_block: A block that takes a tuple with one element of each sequence.

    Returns:
        `Zip() >> Map(elem_block)`.

    Examples:
        >>> block = (td.Map(td.Scalar()), td.Map(td.Scalar())) >> td.ZipWith(td.Function(torch.add))
        >>> block.eval(([1, 2], [10, 20]), tolist=True)
        [11.0, 22.0]
    """
    return Pipe(Zip(), Map(elem_block), name=name)


class Fold(Block):
    """Combines the elements of a sequence into a state, from left to right.

    It takes a sequence, a uniform tuple or a Python iterable, and gives the last state.

    Args:
        combine_block: Takes `(state, element)` and gives the next state.
        start_block: The first state: a block that takes nothing, or a tensor.

    Examples:
        >>> digits = td.Fold(td.Function(lambda total, x: 10 * total + x), td.Zeros("float32"))
        >>> (td.Map(td.Scalar()) >> digits).eval([1, 2, 3], tolist=True)
        123.0
    """

    def __init__(self, combine_block: Any, start_block: Any, name: str | None = None) -> None:
        self.combine_block, self.start_block = map(convert_to_block, (combine_block, start_block))
        super().__init__([self.combine_block, self.start_block], name=name)

    def _inside(self) -> list[Block]:
        return [self.start_block, self.combine_block]

    def _infer(self) -> None:
        combine, start = self._children
        start._in.set(VOID)
        if combine.input_type:
            self._out.set(combine._in.items(2)[0], combine._in.origin)
        tie(start._out, combine._out, self._out)
        element = self.input_type and self._in.element()
        if element and self._out.type:
            combine._in.set((self._out.type, element), self._in.origin)

    def _compile(self, program: Builder) -> Closure:
        combine, start = map(program.closure, self._children)

        def fold(run: Run, x: Any) -> Any:
            state = start(run, None)
            for index, element in enumerate(_elements(x)):
                try:
                    state = combine(run, (state, element))
                except Exception as error:
                    _blame_element(error, self, index)
                    raise
            return state

        return fold


class RNN(Block):
    """Runs a cell along a sequence, and gives the sequence of its outputs and the last state.

    Args:
        cell: Takes `(element, state)` and gives `(output, state)`.
        initial_state: A block that takes nothing, or a tensor. By default zeros.
        initial_state_from_input: Take `(sequence, first state)` in place of a sequence.

    Raises:
        ValueError: Both sources of the first state are given.
        TypeError: Neither is, and the cell's output type is unknown.

    Examples:
        >>> rnn = td.RNN(td.Function(lambda x, total: (total, total + x)), td.Zeros("float32"))
        >>> (td.Map(td.Scalar()) >> rnn).eval([1, 2, 3], tolist=True)
        ([0.0, 1.0, 3.0], 6.0)
    """

    def __init__(
        self,
        cell: Any,
        initial_state: Any = None,
        initial_state_from_input: bool = False,
        name: str | None = None,
    ) -> None:
        children = [convert_to_block(cell)]
        if initial_state is not None:
            if initial_state_from_input:
                raise ValueError(
                    "the initial state comes from initial_state or the input, not both"
                )
            children.append(convert_to_block(initial_state))
        elif not initial_state_from_input:
            if children[0].set_output_type(children[0].output_type).output_type is None:
                raise TypeError(
                    "RNN cannot tell the type of the state. Give it an initial_state, such as "
                    "td.Zeros(size), or use set_output_type on the cell."
                )
            children.append(Zeros(children[0]._out.items(2)[1]))
        super().__init__(children, name=name)

    def _infer(self) -> None:
        cell, *start = self._children
        states = [port.items(2)[1] for port in (cell._in, cell._out, self._out) if port.type]
        element = None
        if start:
            start[0]._in.set(VOID)
            start[0]._out.set(states[0] if states else None, cell._out.origin)
            states = [start[0]._out.type] if start[0]._out.type else []
            element = self.input_type and self._in.element()
        elif self.input_type:
            sequence, state = self._in.items(2)
            if sequence != PY and type(sequence) is not SequenceType:
                self._in.refuse("a sequence with an end, and a state")
            element, states = getattr(sequence, "element_type", PY), [state]
        if element and states:
            cell._in.set((element, states[0]), self._in.origin)
        if cell._out.type:
            output, state = cell._out.items(2)
            if states and state != states[0]:
                cell._out.refuse(f"an output and a state of {states[0]}")
            self._out.set((SequenceType(output), state))

    def _compile(self, program: Builder) -> Closure:
        cell, *start = map(program.closure, self._children)

        def rnn(run: Run, x: Any) -> Any:
            sequence, state = (x, start[0](run, None)) if start else x
            outputs, elements = [], _elements(sequence)
            try:
                for element in elements:
                    output, state = cell(run, (element, state))
                    outputs.append(output)
                return outputs, state
            except Exception as error:
                _blame_element(error, self, len(outputs))
                raise

        return rnn


class Reduce(Block):
    """Combines neighbours in rounds until one is left, so `n` elements take about `log2(n)` rounds.

    It takes a sequence or a uniform tuple, and gives a value of the elements' type.

    Args:
        combine_block: Takes a pair of elements and gives one.
        default_block: Takes nothing, and serves only an empty input. By default zeros.

    Examples:
        >>> (td.Map(td.Scalar()) >> td.Reduce(td.Function(torch.mul))).eval([2, 3, 4], tolist=True)
        24.0
    """

    def __init__(
        self, combine_block: Any, default_block: Any = None, name: str | None = None
    ) -> None:
        given = [combine_block] if default_block is None else [combine_block, default_block]
        super().__init__(list(map(convert_to_block, given)), name=name)

    def _infer(self) -> None:
        combine, *default = self._children
        if self.input_type:
            self._out.set(self._in.element(python=False), self._in.origin)
        if combine.input_type:
            self._out.set(combine._in.items(2)[0], combine._in.origin)
        tie(self._out, combine._out, *[x.set_input_type(VOID)._out for x in default])
        if found := self._out.type:
            combine._in.set((found, found), self._out.origin)
        if not default:
            require_zeros(self._out)

    def _compile(self, program: Builder) -> Closure:
        combine, *given = map(program.closure, self._children)
        default = given[0] if given else zeros(self.output_type)

        def reduce(run: Run, x: Any) -> Any:
            while len(x) > 1:
                pairs = zip(x[::2], x[1::2], strict=False)
                x = [*[combine(run, pair) for pair in pairs], *x[len(x) - len(x) % 2 :]]
            return x[0] if x else default(run, None)

        return reduce


class _Reduction(Block):
    """One segment reduction for all sequences in a step. An empty one gives zeros."""

    _method: ClassVar[str]

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name=name)

    def _infer(self) -> None:
        if self.input_type:
            self._out.set(self._in.element(python=False), self._in.origin)
        if found := self._out.type:
            wanted = "float" if self._method == "mean" else ""
            if (
                not isinstance(found, TensorType)
                or found.dtype == "bool"
                or wanted not in found.dtype
            ):
                self._out.refuse(f"a tensor of {wanted or 'number'}s")

    def _compile(self, program: Builder) -> Closure:
        found, empty = self.output_type, zeros(self.output_type)
        batch_function = BatchFunction(self._reduce, found)
        operation = program.operation((self._method, found), self._title(), batch_function, found)

        def reduce(run: Run, x: Any) -> Any:
            if len(x) > 1:
                return run.reduce(operation, x)
            return x[0] if x else empty(run, None)

        return reduce

    def _reduce(self, members: Ragged) -> list[torch.Tensor]:
        return [getattr(members, self._method)().to(members.values.dtype)]


class Sum(_Reduction):
    """Gives the elementwise sum of a sequence or uniform tuple of tensors; zeros if it is empty.

    Examples:
        >>> (td.Map(td.Vector(2)) >> td.Sum()).eval([[1, 4], [3, 2]], tolist=True)
        [4.0, 6.0]
    """

    _method = "sum"


class Mean(_Reduction):
    """Gives the elementwise mean of a sequence or uniform tuple of float tensors.

    An empty sequence gives zeros.

    Examples:
        >>> (td.Map(td.Vector(2)) >> td.Mean()).eval([[1, 4], [3, 2]], tolist=True)
        [2.0, 3.0]
    """

    _method = "mean"


class Min(_Reduction):
    """Gives the elementwise minimum of a sequence or uniform tuple of tensors.

    An empty sequence gives zeros. On a tie the first element gets the gradient.

    Examples:
        >>> (td.Map(td.Vector(2)) >> td.Min()).eval([[1, 4], [3, 2]], tolist=True)
        [1.0, 2.0]
    """

    _method = "min"


class Max(_Reduction):
    """Gives the elementwise maximum of a sequence or uniform tuple of tensors.

    An empty sequence gives zeros. On a tie the first element gets the gradient.

    Examples:
        >>> (td.Map(td.Vector(2)) >> td.Max()).eval([[1, 4], [3, 2]], tolist=True)
        [3.0, 4.0]
    """

    _method = "max"
