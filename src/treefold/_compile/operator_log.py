"""Note the ATen operators that an operation and its backward run on one real batch.

A tensor is noted as a place in some memory, so views need no rules. Operators that `lowering` has
no rule for are decomposed.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from treefold._compile.call_log import require_loggable
from treefold._compile.decompositions import DECOMPOSITIONS, repeat
from treefold._compile.errors import Unfusable
from treefold._ir.signature import Batch
from treefold._torch.calls import Operator, tensors_among
from treefold._torch.internals import watching_operators

BatchFunction = Callable[[Batch], Sequence[Tensor]]
_UNSAFE_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_WRITES = ("copy_", "fill_", "zero_")


class Location(NamedTuple):
    """A tensor, in the memory with this number."""

    memory: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class LoggedCall(NamedTuple):
    op: Operator
    args: tuple[object, ...]
    """All that may be given by position, with a `Location` for each tensor."""
    kwargs: dict[str, object]
    results: list[Location]
    is_backward: bool


class OperatorLog:
    """The operators of one forward and backward run. Those that `is_known` stay whole."""

    def __init__(
        self,
        function: BatchFunction,
        batch: Batch,
        weights: Sequence[Tensor],
        is_known: Callable[[Operator], bool],
    ) -> None:
        self.calls: list[LoggedCall] = []
        self.tensors: list[Tensor] = []
        """For each memory, the first tensor over it."""
        self.drawn: list[Tensor] = []
        """What each random operator gave."""
        self._numbers: dict[int, int] = {}
        self._by_row: set[int] = set()
        self._open: list[Operator] = []  # those that are being decomposed
        self._is_known, self._is_backward, learns = is_known, False, torch.is_grad_enabled()
        own = [_alone(x, weights).requires_grad_(x.requires_grad) for x in weights]
        copies = [x.detach().clone() for x in batch.tensors]
        arguments = [x.requires_grad_(learns and x.is_floating_point()) for x in copies]
        self.weights, self.arguments = self._places(own), self._places(arguments, by_row=True)
        self.offsets, self.batch = self._places(batch.offsets, by_row=True), batch
        swap = Swap(dict(zip(map(id, weights), own, strict=True)))
        with swap, watching_operators(self):
            results = function(batch._replace(tensors=arguments))
        self.sparse = [any(x is y for y in swap.sparse) for x in own]
        self.outcome, self.results = [x.detach().clone() for x in results], self._places(results)
        tangents = [torch.ones(x.shape, dtype=x.dtype) for x in results]
        self.tangents, self._is_backward = self._places(tangents, by_row=True), True
        pairs = [pair for pair in zip(results, tangents, strict=True) if pair[0].requires_grad]
        found: dict[int, Tensor | None] = {}
        if pairs and (wanted := [x for x in own + arguments if x.requires_grad]):
            outputs, seeds = zip(*pairs, strict=True)
            with watching_operators(self):
                gradients = torch.autograd.grad(outputs, wanted, seeds, allow_unused=True)
            found = dict(zip(map(id, wanted), gradients, strict=True))
        each = [found.get(id(x)) for x in own + arguments]
        self.gradients = [None if x is None else self._place(x) for x in each]
        """The gradient, or None, of each weight and then of each argument."""

    def _place(self, x: Tensor) -> Location:
        if x.layout != torch.strided or not x.is_cpu:
            raise Unfusable("it uses a tensor that is sparse, or not on the CPU")
        if (memory := self._numbers.setdefault(_memory(x), len(self.tensors))) == len(self.tensors):
            self.tensors.append(x)
        return Location(memory, x.dtype, tuple(x.shape), x.stride(), int(x.storage_offset()))

    def _places(self, tensors: Sequence[Tensor], by_row: bool = False) -> list[Location]:
        if by_row:
            self._by_row.update(map(_memory, tensors))
        return list(map(self._place, tensors))

    def __torch_dispatch__(self, op: Any, _: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs, schema, name = kwargs or {}, op._schema, op.overloadpacket.__name__
        omitted = schema.arguments[len(args) :]
        args = (*args, *[x.default_value for x in omitted if not x.kwarg_only])
        given = tensors_among((args, kwargs))
        by_row = not given or not self._by_row.isdisjoint(map(_memory, given))  # as far as known
        with watching_operators(self):  # as autograd would have, were it not off in here
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        is_view = op.is_view or torch.Tag.inplace_view in op.tags or name in _UNSAFE_VIEWS
        if is_view and op.namespace == "aten":
            self._places(given)
            return op(*args, **kwargs)
        # Some of torch's decompositions call the operator that they decompose.
        if self._open.count(op) < 2 and (parts := self._decomposition(op, by_row, args)):
            self._open.append(op)
            with watching_operators(self):
                result = parts(*args, **kwargs)
            self._open.pop()
            if result is not NotImplemented:
                return result
        noted = tree_map_only(Tensor, self._place, (args, kwargs))
        if name == "embedding_dense_backward":  # which would make a whole table
            result = args[0].new_empty(args[2], args[0].shape[-1])
        else:
            result = op(*args, **kwargs)
        results = list(result) if isinstance(result, tuple | list) else [result]
        if not all(x is None or isinstance(x, Tensor) for x in results):
            raise Unfusable("it reads a value")
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.drawn.append(results[0].clone())
        places = self._places([x for x in results if x is not None], by_row)
        self.calls.append(LoggedCall(op, noted[0], noted[1], places, self._is_backward))
        return result

    def _decomposition(self, op: Any, by_row: bool, args: object) -> Callable[..., object] | None:
        name = op.overloadpacket.__name__
        if op.namespace == "prims":
            return DECOMPOSITIONS.get(f"prims.{name}", op.impl_aten)
        if name == "repeat":  # which may make rows of a weight
            return repeat
        if name in DECOMPOSITIONS and by_row:
            return DECOMPOSITIONS[name]
        if self._is_known(op):
            return None
        if op._schema.is_mutable and name not in _WRITES:
            if not hasattr(torch.ops.aten, name[:-1]) or not name.endswith("_"):
                raise Unfusable(f"it calls {name}")
            pure = getattr(torch.ops.aten, name[:-1])
            return lambda x, *others, **options: x.copy_(pure(x, *others, **options))
        return decomposition_table.get(op) if by_row and tensors_among(args) else None


def _memory(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def _alone(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """Return the weight in memory that no other one has, so that each use tells which it is."""
    if sum(_memory(y) == _memory(x) for y in weights) == 1:
        return x.detach()
    copy = torch.empty(x.untyped_storage().nbytes() // x.itemsize, dtype=x.dtype)
    copy = copy.copy_(x.detach().as_strided(copy.shape, [1], 0))
    return copy.as_strided(x.shape, x.stride(), x.storage_offset()).detach()


class Swap(TorchFunctionMode):
    """Gives the operation leaves of our own for its weights, which have no hooks or history."""

    def __init__(self, own: dict[int, Tensor]) -> None:
        self._own, self.sparse = own, list[Tensor]()

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        require_loggable(func)  # a trace has not been vetted, and a few of its rules read values
        given = args, kwargs or {}
        args, kwargs = tree_map_only(Tensor, lambda x: self._own.get(id(x), x), given)
        if func is torch.nn.functional.embedding and kwargs["sparse"]:
            if not any(args[1] is x for x in self._own.values()):
                raise Unfusable("it has a sparse embedding of a computed table")
            self.sparse.append(args[1])
            kwargs["sparse"] = False
        return func(*args, **kwargs)
