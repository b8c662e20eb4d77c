"""Record the calls of some examples, one at a time."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from treefold._ir.tape import Tape
from treefold._loom.ops import LoomOp, TypeShape

_by_kind: Any = partial(defaultdict, dict)


@dataclass(eq=False, repr=False)
class Woven:
    """What a weaver has recorded. A result is the number of a value on the tape."""

    loom: str
    """What the loom that it is for looks like."""
    tape: Tape = field(default_factory=Tape)
    kinds: list[TypeShape] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    constants: dict[TypeShape, dict[int, Any]] = field(default_factory=_by_kind)
    rows: dict[TypeShape, dict[int, int]] = field(default_factory=_by_kind)
    named: dict[str, int] = field(default_factory=dict)
    outputs: list[int] = field(default_factory=list)

    def copy(self) -> "Woven":
        new = Woven(self.loom, copy.deepcopy(self.tape), [*self.kinds], [*self.depths])
        new.constants.update({kind: dict(x) for kind, x in self.constants.items()})
        new.rows.update({kind: dict(x) for kind, x in self.rows.items()})
        new.named, new.outputs = dict(self.named), [*self.outputs]
        return new


class Vocabulary(Protocol):
    """What a weaver may use: the parts of its loom."""

    type_shapes: list[TypeShape]
    _kinds: set[TypeShape]
    _ops: dict[str, tuple[int, LoomOp]]
    _named: dict[str, Any]
    _batch_inputs: dict[TypeShape, Any]
    _max_depth: int | None
    _fed: Any
    _is_dry: bool


class Weaver:
    """Records calls for a loom to run. Get one from `Loom.make_weaver`.

    A result is an integer that stands for a value. Each operation and named tensor of the loom is
    an attribute: `weaver.add(a, b)` gives the one result of `add`, or a list if it has several.
    `weaver(value)` is short for `weaver.constant(value)`.

    Examples:
        >>> from treefold import loom
        >>> same = loom.PassThroughLoomOp(loom.TypeShape("float32", ()))
        >>> w = loom.Loom(named_ops={"same": same}).make_weaver()
        >>> w.depth(w.same(w.same(w(np.float32(1)))))
        2
    """

    def __init__(self, loom: Vocabulary, woven: Woven) -> None:
        self._loom, self._woven = loom, woven

    def constant(self, value: Any, tag: str = "") -> int:
        """Record a constant.

        Args:
            value: A NumPy value.
            tag: The tag of its kind.

        Returns:
            The result that stands for it.

        Raises:
            TypeError: Its dtype, shape and tag are not a kind that the loom knows.
        """
        array = np.array(value)
        result = self._leaf(self._known(TypeShape(array.dtype, array.shape, tag)))
        self._woven.constants[self._woven.kinds[result]][result] = array
        return result

    __call__ = constant

    def named_tensor(self, name: str) -> int:
        """The result that stands for the loom's tensor of this name."""
        if name not in self._woven.named:
            self._woven.named[name] = self._leaf(self._loom._named[name][1])
        return self._woven.named[name]

    def batch_input(self, type_shape: TypeShape, batch_idx: int) -> int:
        """Refer to one row of a batch input.

        Args:
            type_shape: The kind of the batch input.
            batch_idx: The row.

        Returns:
            The result that stands for it.

        Raises:
            TypeError: The loom does not know this kind.
            AssertionError: It has no batch input of this kind, or the row is negative.
        """
        if self._known(type_shape) not in self._loom._batch_inputs:
            raise AssertionError(f"the loom has no batch input for {type_shape}")
        if batch_idx < 0:
            raise AssertionError(f"a batch input has no row {batch_idx}")
        result = self._leaf(type_shape)
        self._woven.rows[type_shape][result] = int(batch_idx)
        return result

    def op(self, op_name: str, args: Sequence[int]) -> list[int]:
        """Record a call of an operation.

        Args:
            op_name: Its name in the loom.
            args: Results of this weaver, one for each argument.

        Returns:
            The list of its results.

        Raises:
            NameError: The loom has no such operation.
            TypeError: An argument is not a result.
            AssertionError: The arguments are of other kinds, or the call exceeds `max_depth`.
        """
        if op_name not in self._loom._ops:
            raise NameError(f"the loom has no operation {op_name!r}")
        (number, op), woven = self._loom._ops[op_name], self._woven
        kinds = list(map(self.get_type_shape, args := list(args)))
        if kinds != list(op.input_type_shapes):
            raise AssertionError(f"{op_name} takes {op.input_type_shapes}, not {kinds}")
        depth, limit = 1 + max(woven.depths[x] for x in args), self._loom._max_depth
        if limit is not None and depth > limit:
            raise AssertionError(f"this call of {op_name} is deeper than max_depth, {limit}")
        count = len(op.output_type_shapes)
        first = woven.tape.add_call(number, 0, args, [], count)
        woven.kinds += op.output_type_shapes
        woven.depths += [depth] * count
        return list(range(first, first + count))

    def add_output(self, result: int) -> None:
        """Mark a result as the next row of the loom's `output_tensor` of its kind."""
        self.get_type_shape(result)
        self._woven.outputs.append(result)

    def build_feed_dict(self, outputs: Iterable[int] | None = None) -> dict[Any, Any]:
        """Make the feed that runs what has been recorded.

        Args:
            outputs: Results to mark as outputs first, after any that are marked already.

        Returns:
            A feed for the loom's output tensors. With `dry_run` it is empty.
        """
        for result in () if outputs is None else outputs:
            self.add_output(result)
        return {} if self._loom._is_dry else {self._loom._fed: self.serialize()}

    def serialize(self) -> Woven:
        """What has been recorded so far, to feed to `loom.input_tensor`. It can be pickled."""
        return self._woven.copy()

    def get_type_shape(self, result: int) -> TypeShape:
        """The kind of a result."""
        is_number = type(result) is int or isinstance(result, np.integer)
        if not (is_number and 0 <= result < len(self._woven.kinds)):
            raise TypeError(f"{result!r:.60} is no result of this weaver; make one with constant")
        return self._woven.kinds[result]

    def depth(self, result: int) -> int:
        """The longest chain of calls that leads to a result. A constant has depth 0."""
        self.get_type_shape(result)
        return self._woven.depths[result]

    @property
    def deepest(self) -> int:
        """The greatest depth of any result so far."""
        return max(self._woven.depths, default=0)

    def __getattr__(self, name: str) -> Any:
        if name != "_loom" and name in self._loom._named:
            return self.named_tensor(name)
        if name != "_loom" and name in self._loom._ops:
            return partial(self._call, name)
        raise AttributeError(f"the loom has no operation or named tensor {name!r}")

    def _call(self, name: str, *args: int) -> int | list[int]:
        results = self.op(name, args)
        return results[0] if len(results) == 1 else results

    def _known(self, kind: TypeShape) -> TypeShape:
        if kind not in self._loom._kinds:
            raise TypeError(f"{kind} is none of the loom's kinds: {self._loom.type_shapes}")
        return kind

    def _leaf(self, kind: TypeShape) -> int:
        self._woven.kinds.append(kind)
        self._woven.depths.append(0)
        return self._woven.tape.add_constant()
