"""Blocks that choose what to run: by the example, or by a computed value."""

import operator
from itertools import count
from typing import Any

from treefold._blocks.block import Block, convert_to_block
from treefold._blocks.combinators import keyed_blocks
from treefold._blocks.compilable import Builder, Closure
from treefold._blocks.inference import tie
from treefold._blocks.inputs import InputTransform
from treefold._blocks.run import Run
from treefold._blocks.tensors import require_zeros, zeros
from treefold._blocks.trail import blame, subscript
from treefold._blocks.types import PY, VOID, TensorType
from treefold._record.builder import runaway


class OneOf(Block):
    """Runs one of several blocks, chosen by a key that is computed in Python.

    It takes the input of `key_fn`, and gives the result of the chosen case.

    Args:
        key_fn: A function of the input, or a block that gives a Python object.
        case_blocks: A dict, a list of `(key, block)`, or a tuple. All give one type.
        pre_block: If given, the case gets this block's result in place of the input.

    Raises:
        ValueError: There are no cases.
        KeyError: When run, the key names no case.

    Examples:
        >>> block = td.OneOf(type, {int: td.Scalar(), str: td.Length()})
        >>> block.eval(7, tolist=True), block.eval("abc", tolist=True)
        (7.0, 3.0)
    """

    def __init__(
        self, key_fn: Any, case_blocks: Any, pre_block: Any = None, name: str | None = None
    ) -> None:
        self._cases = dict(keyed_blocks(case_blocks))
        if not self._cases:
            raise ValueError("OneOf needs at least one case")
        self._key = (
            InputTransform(key_fn)
            if callable(key_fn) and not isinstance(key_fn, Block)
            else convert_to_block(key_fn)
        )
        self._before = [] if pre_block is None else [convert_to_block(pre_block)]
        super().__init__([self._key, *self._before, *self._cases.values()], name=name)

    def _infer(self) -> None:
        self._key._out.set(PY)
        tie(self._in, self._key._in, *[x._in for x in self._before])
        source = self._before[0]._out if self._before else self._in
        tie(source, *[case._in for case in self._cases.values()])
        tie(*[case._out for case in self._cases.values()], self._out)

    def _compile(self, program: Builder) -> Closure:
        key_of, before = program.closure(self._key), list(map(program.closure, self._before))
        cases = {key: program.closure(case) for key, case in self._cases.items()}

        def one_of(run: Run, x: Any) -> Any:
            key = key_of(run, x)
            if (case := cases.get(key)) is None:
                raise KeyError(f"{key!r:.60} is none of the cases {list(cases)!r:.200}")
            try:
                return case(run, before[0](run, x) if before else x)
            except Exception as error:
                blame(error, self._cases[key], self._title() + subscript(key))
                raise

        return one_of


class Optional(Block):
    """Handles an input that may be None.

    It takes a Python object, and gives `some_case` of it, or for None the value of `none_case`.

    Args:
        some_case: The block for an input that is not None.
        none_case: A block that takes nothing, or a tensor, of the same type. By default zeros.

    Examples:
        >>> td.Optional(td.Vector(2)).eval(None, tolist=True)
        [0.0, 0.0]
    """

    def __init__(self, some_case: Any, none_case: Any = None, name: str | None = None) -> None:
        given = [some_case] if none_case is None else [some_case, none_case]
        super().__init__(list(map(convert_to_block, given)), PY, None, name)

    def _infer(self) -> None:
        some, *none = self._children
        tie(self._in, some._in)
        tie(some._out, self._out, *[x.set_input_type(VOID)._out for x in none])
        if not none:
            require_zeros(self._out)

    def _compile(self, program: Builder) -> Closure:
        some, *given = map(program.closure, self._children)
        none = given[0] if given else zeros(self.output_type)

        def optional(run: Run, x: Any) -> Any:
            try:
                return none(run, None) if x is None else some(run, x)
            except Exception as error:
                blame(error, self._children[-(x is None)])
                raise

        return optional


class Branching(Block):
    """A block that waits for a computed value, while the other examples catch up."""

    _branches = True

    def _infer(self) -> None:
        self._children[0]._out.set(TensorType((), "bool"))
        tie(self._in, *[x._in for x in self._children if x.input_type != VOID])


class Cond(Branching):
    """Runs one of two blocks, chosen by a computed value.

    It gives `true_block` or `false_block` of its input. Both give one type.

    Args:
        pred: A block that gives a bool scalar for the input.
        true_block: Runs if that is true.
        false_block: Runs if it is false.

    Examples:
        >>> flip = td.Cond(td.Function(lambda x: x < 0), td.Function(torch.neg), td.Identity())
        >>> (td.Scalar() >> flip).eval(-3, tolist=True)
        3.0
    """

    def __init__(
        self, pred: Any, true_block: Any, false_block: Any, name: str | None = None
    ) -> None:
        super().__init__(list(map(convert_to_block, (pred, true_block, false_block))), name=name)

    def _infer(self) -> None:
        super()._infer()
        tie(*[x._out for x in self._children[1:]], self._out)

    def _compile(self, program: Builder) -> Closure:
        pred, if_true, if_false = map(program.closure, self._children)
        return lambda run, x: (if_true if run.give(pred(run, x)) else if_false)(run, x)


class While(Branching):
    """Repeats `x = body(x)` while `pred(x)` holds.

    It takes the first `x` and gives the last.

    Args:
        pred: A block that gives a bool scalar.
        body: A block that gives the type that it takes.
        max_iterations: The most times that `body` runs.

    Raises:
        ValueError: `max_iterations` is negative.
        RuntimeError: When run, the loop exceeds the model's `max_calls`.

    Examples:
        >>> double = td.While(td.Function(lambda x: x < 10), td.Function(lambda x: 2 * x))
        >>> (td.Scalar() >> double).eval(3, tolist=True)
        12.0
    """

    def __init__(
        self, pred: Any, body: Any, max_iterations: int | None = None, name: str | None = None
    ) -> None:
        if max_iterations is not None and operator.index(max_iterations) < 0:
            raise ValueError(f"max_iterations must be None or at least 0, not {max_iterations!r}")
        self._limit = max_iterations
        super().__init__(list(map(convert_to_block, (pred, body))), name=name)

    def _infer(self) -> None:
        super()._infer()
        tie(self._in, self._children[1]._out, self._out)

    def _compile(self, program: Builder) -> Closure:
        pred, body = map(program.closure, self._children)

        def loop(run: Run, x: Any) -> Any:
            for done in count() if self._limit is None else range(self._limit):
                if not run.give(pred(run, x)):
                    break
                if done >= run.recorder.builder.max_calls:  # a loop may make no call at all
                    raise runaway(run.recorder.builder.max_calls)
                x = body(run, x)
            return x

        return loop
