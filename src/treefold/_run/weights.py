"""Defer the weight gradients of linear layers and embeddings to one product or scatter.

A step of three rows would otherwise make a gradient the size of the whole weight, and add it to the
total. Here each use only notes its input and its incoming gradient. All uses hang from one node,
which autograd therefore reaches last, and which does the work for all of them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import Node

from treefold._ir.signature import Batch, Signature
from treefold._run.passes import PerPass
from treefold._run.products import (
    FULL_PRODUCT,
    Defers,
    linear,
    product,
    weight_gradient,
    with_faster_products,
)
from treefold._torch.internals import (
    Function,
    is_plain_eager,
    is_view,
    pop_function_mode,
    push_function_mode,
    saved_tensor_hook,
)
from treefold._tuning import counts, thresholds


class DeferredWeights(Defers):
    """Takes over `F.linear`, `x @ weight` and `F.embedding` on trainable weights, in one batch."""

    def __init__(self) -> None:
        self._hook = saved_tensor_hook()
        self._totals: dict[tuple[object, ...], tuple[object, ...]] = {}
        self._weightless: set[Signature] = set()
        self._deferred = 0

    def runner(self, signature: Signature) -> Callable[[Batch], Sequence[Tensor]]:
        """Return a function that runs a step of this signature."""
        if not signature.mode.grad:
            return with_faster_products(signature.run)
        return partial(self._run, signature)

    def _run(self, signature: Signature, batch: Batch) -> Sequence[Tensor]:
        """Run a step under this mode, unless that once found no weight: it slows torch calls."""
        if signature in self._weightless:
            return signature.run(batch)
        before = self._deferred
        push_function_mode(self)
        try:
            results = signature.run(batch)
        finally:
            pop_function_mode()
        if self._deferred == before:
            self._weightless.add(signature)
        return results

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func in _RULES and types in ((), (Tensor,)) and self._can_defer():
            result = _RULES[func](self, *args, **kwargs) if kwargs else _RULES[func](self, *args)
            if result is not None:
                self._deferred += 1
                counts.deferred_gradients += 1
                return result
        return func(*args, **kwargs) if kwargs else func(*args)

    def _can_defer(self) -> bool:
        # A checkpoint inside the operation reruns it unwatched, and must save the same.
        return torch.is_grad_enabled() and is_plain_eager() and saved_tensor_hook() is self._hook

    def _linear(
        self, input: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False
    ) -> Tensor | None:
        if input.is_nested or input.layout != torch.strided:
            return None
        key = (id(weight), id(bias), transposed)
        if key not in self._totals:
            plain_bias = bias is None or (bias.is_leaf and bias.shape == weight.shape[:1])
            is_small = weight.is_cpu and weight.numel() < thresholds.deferred_weight
            if is_small or not (_is_weight(weight) and plain_bias):
                return None
            matrix = weight.t() if transposed else weight[:]
            notes = PerPass(partial(Products, transposed))
            self._totals[key] = _Total.apply(notes, weight, bias), (notes, matrix, bias)
        result: Tensor = _Linear.apply(input, *self._totals[key])
        return result

    def _matmul(self, input: Tensor, other: object, **options: object) -> Tensor | None:
        if options or not isinstance(other, Tensor):
            return None
        return self._linear(input, other, transposed=True)

    def _embedding(self, input: Tensor, weight: Tensor, **options: Any) -> Tensor | None:
        if options["max_norm"] is not None or options["scale_grad_by_freq"]:
            return None
        padding, sparse = options["padding_idx"], options["sparse"]
        key = (id(weight), padding, sparse)
        if key not in self._totals:
            if not _is_weight(weight):
                return None
            rows = len(weight)
            padding = -1 if padding is None else padding % rows
            notes = PerPass(lambda: Lookups(rows, padding, sparse))
            self._totals[key] = notes, _Total.apply(notes, weight, None), weight.detach()
        result: Tensor = _Embedding.apply(input, *self._totals[key])
        return result


_RULES: dict[Callable[..., object], Callable[..., Tensor | None]] = {
    F.linear: DeferredWeights._linear,
    F.embedding: DeferredWeights._embedding,
    torch.mm: DeferredWeights._matmul,
    torch.matmul: DeferredWeights._matmul,
    Tensor.matmul: DeferredWeights._matmul,
}


def _is_weight(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.requires_grad
        and tensor.is_leaf
        and tensor.dim() == 2
        and tensor.is_floating_point()
        and tensor.layout == torch.strided
    )


def added(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    """Add two gradients, either of which may be missing or sparse."""
    if total is None or part is None:
        return part if total is None else total
    return part + total if total.is_sparse else total + part


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def _as_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])


class Products:
    """The uses of one linear layer in one backward pass."""

    def __init__(self, transposed: bool = False) -> None:
        self._held: list[tuple[Tensor, Tensor]] = []
        self._rows, self._transposed = 0, transposed
        self.extra: list[Sequence[Tensor | None]] = []
        """Gradients of the weight and the bias that were computed elsewhere."""
        self._total: tuple[Tensor, Tensor] | None = None

    def note(self, input: Tensor, gradient: Tensor) -> None:
        use = (input, gradient) if input.dim() == 2 else (_as_matrix(input), _as_matrix(gradient))
        rows = use[0].shape[0]
        if rows >= FULL_PRODUCT:
            self._add(*use)
            return
        self._held.append(use)
        self._rows += rows
        if self._rows >= FULL_PRODUCT:
            self.gradients()

    def gradients(self) -> tuple[Tensor | None, Tensor | None]:
        if self._held:
            inputs, gradients = map(_joined, zip(*self._held, strict=True))
            self._held, self._rows = [], 0
            self._add(inputs, gradients)
        weight, bias = self._total or (None, None)
        return weight.t() if self._transposed and weight is not None else weight, bias

    def _add(self, input: Tensor, gradient: Tensor) -> None:
        weight, before = self._total or (None, None)
        bias = gradient.sum(0)
        weight = weight_gradient(input, gradient, weight)
        self._total = weight, bias if before is None else before.add_(bias)


class Lookups:
    """The uses of one embedding in one backward pass."""

    def __init__(self, rows: int, padding: int, sparse: bool) -> None:
        self._options = rows, padding, False, sparse
        self._held: list[tuple[Tensor, Tensor]] = []
        self.extra: list[Sequence[Tensor | None]] = []

    def note(self, ids: Tensor, gradient: Tensor) -> None:
        self._held.append((_as_matrix(gradient), ids.flatten().long()))

    def gradients(self) -> tuple[Tensor | None, None]:
        if not self._held:
            return None, None
        gradient, ids = map(_joined, zip(*self._held, strict=True))
        return torch.ops.aten.embedding_backward(gradient, ids, *self._options), None


class _Total(Function):
    """The node that all uses of a weight hang from, by its empty token."""

    @staticmethod
    def forward(ctx: Any, notes: object, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.notes = notes
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        notes = ctx.notes.take()
        totals = list(notes.gradients())
        for extra in notes.extra:
            totals[: len(extra)] = map(added, totals, extra)
        return None, totals[0], totals[1] if ctx.needs_input_grad[2] else None


def is_total(node: Node) -> bool:
    """Tell whether this is the node that all uses of a deferred weight hang from."""
    return getattr(node, "_forward_cls", None) is _Total


def screen_use(
    use: Node,
    must_see: Callable[[Tensor, Tensor], bool],
    see: Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]],
) -> Callable[[], object]:
    """Let `see` replace the gradients that one use sends to its weight and bias.

    That happens only if `must_see(input, gradient)` is true. Return a function that undoes this.
    """
    vars(use)["screen"] = must_see, see
    return partial(vars(use).pop, "screen", None)


def _note(ctx: Any, input: Tensor, gradient: Tensor) -> None:
    screen = vars(ctx).get("screen")
    if screen is None or not screen[0](input, gradient):
        return ctx.notes.get().note(input, gradient)  # type: ignore[no-any-return]
    alone = ctx.notes.create()
    alone.note(input, gradient)
    ctx.notes.get().extra.append(screen[1](alone.gradients()))


class _Linear(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _: Tensor, layer: tuple[PerPass[Products], Tensor, Tensor | None]
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.notes, weight, bias = layer
        ctx.save_for_backward(x, weight)
        result = linear(x, weight, bias)
        return result.detach() if is_view(result) else result  # or it could not be written to

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None
        x, weight = ctx.saved_tensors
        _note(ctx, x, gradient)
        return product(gradient, weight) if ctx.needs_input_grad[0] else None, None, None


class _Embedding(Function):
    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, notes: PerPass[Lookups], _: Tensor, weight: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(ids)
        ctx.notes = notes
        return F.embedding(ids, weight).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        if gradient is not None:
            _note(ctx, ctx.saved_tensors[0], gradient)
        return (None,) * 4
