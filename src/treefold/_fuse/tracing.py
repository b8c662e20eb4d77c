"""Trace an operation and its backward into one graph, with a symbolic number of rows."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.lowering import lowerings, make_fallback
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from treefold._fuse.watch import Unfusable
from treefold._ir.signature import Batch, RowType, Signature, Slot

aten = torch.ops.aten
_OPTIONS = {"size_asserts": False, "alignment_asserts": False, "fallback_random": True}
_STAND_INS = 1_000_003, 50_026  # one odd and one even
# Compiled indexing would wrap a negative index around, or abort the process on a large one.
_LEFT_TO_TORCH = {
    aten.embedding.default,
    aten.embedding_dense_backward.default,
    aten.index_add.default,
    aten.index_select.default,
    aten.nll_loss_backward.default,
    aten.nll_loss_forward.default,
}
for _operator in _LEFT_TO_TORCH - lowerings.keys():
    make_fallback(_operator, warn=False, override_decomp=True)


class Symbols:
    """Tensors without numbers, some of whose sizes are unknown."""

    def __init__(self) -> None:
        self._shapes = ShapeEnv()
        self.mode = FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True)
        self._sizes: list[Any] = []

    def size(self) -> Any:
        hint, source = 211 + 12 * len(self._sizes), ConstantSource(f"size{len(self._sizes)}")
        symbol = self._shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
        self._sizes.append(symbol)
        return self._shapes.create_symintnode(symbol, hint=hint, source=source)

    def rows(self, size: Any, type: RowType) -> Tensor:
        return self.tensor((size, *type.shape), type.dtype)

    def tensor(self, shape: Sequence[Any], dtype: torch.dtype, stride: Any = None) -> Tensor:
        with self.mode:
            if stride is None:
                return torch.empty(shape, dtype=dtype)
            return torch.empty_strided(shape, stride, dtype=dtype)

    def trace(self, function: Callable[..., Any], inputs: Sequence[Any], plain: bool = True) -> Any:
        """With `plain`, in the operators that Inductor knows."""
        with config.patch(_OPTIONS):
            kept = {*_LEFT_TO_TORCH, aten.mm.default, aten.addmm.default}
            table = {op: x for op, x in select_decomp_table().items() if plain and op not in kept}
        with self.mode, enable_python_dispatcher():
            return make_fx(lambda *x: function(*x), table)(*inputs)

    def require_any_size(self) -> None:
        """Call it before compiling, which adds guards that only choose among equal ways."""
        for guard in self._shapes.guards:
            for sizes in ([2, 3] * 50, [3, 2] * 50, [5] * 100, [10**6 + 3, 10**5] * 50):
                if not guard.expr.subs(dict(zip(self._sizes, sizes, strict=False))):
                    raise Unfusable("what it does depends on the number of rows")

    def compile(
        self, function: Callable[..., Any], inputs: Sequence[Any], data: Sequence[Any]
    ) -> Callable[[list[Any]], Sequence[Tensor]]:
        """A function of a list like `inputs`. Integers from those in `data` are the user's."""
        with torch.no_grad():
            graph: GraphModule = self.trace(function, inputs)
            graph.graph.eliminate_dead_code()
            graph.recompile()
            placeholders = zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True)
            _leave_to_torch(graph, {node for node, x in placeholders if any(x is y for y in data)})
            context = torch._guards.tracing(torch._guards.TracingContext(self.mode))
            with config.patch(_OPTIONS), V.set_fake_mode(self.mode), context:
                compiled: Any = compile_fx_inner(graph, inputs, is_inference=True)
        return compiled.current_callable  # type: ignore[no-any-return]


def _leave_to_torch(graph: GraphModule, data: set[Node]) -> None:
    """Let torch make every call on the user's integers, so that bad ones raise as usual."""
    for node in graph.graph.nodes:
        given = [x.meta.get("val") for x in node.all_input_nodes if x in data]
        if any(isinstance(x, Tensor) for x in given):
            data.add(node)
        integers = any(getattr(x, "dtype", None) in (torch.int32, torch.int64) for x in given)
        own = node.target is aten._unsafe_index.Tensor or getattr(node.target, "is_view", True)
        writes = node.target is aten.copy_.default
        if node.target in _LEFT_TO_TORCH or (integers and not own and not writes):
            node.meta["should_fallback"] = True


class Joint:
    """The graph of `(sizes, weights, arguments, offsets, tangents)` to results and gradients."""

    def __init__(
        self,
        function: Callable[[Batch], Any],
        signature: Signature,
        weights: Sequence[Tensor],
        alike: Sequence[int],
    ) -> None:
        symbols = self.symbols = Symbols()
        self.argument_slots, self.result_slots = signature.arguments, signature.results
        distinct = {first: symbols.size() for first in alike}
        sizes = self.sizes = [*(distinct[first] for first in alike), symbols.size()]
        self.weights = [symbols.tensor(x.shape, x.dtype, x.stride()) for x in weights]
        self.offsets = [symbols.tensor([sizes[-1] + 1], torch.int64) for _ in sizes[:-1]]
        arguments, tangents = (self.values(x) for x in (signature.arguments, signature.results))
        groups = [sizes, self.weights, arguments, self.offsets, tangents]
        learn = [x.requires_grad for x in weights] + [x.is_floating_point() for x in arguments]
        swap = _Swap()

        def joint(*flat: Any) -> list[Any]:
            sizes, swap.weights, arguments, offsets, tangents = regroup(flat, groups)
            swap.begin(sizes)
            with swap:
                results = function(Batch(sizes[-1], arguments, offsets))
            if len(swap.places) != len(weights):
                raise Unfusable("its torch calls differ from one call to the next")
            inputs = swap.weights + arguments
            pairs = [pair for pair in zip(results, tangents, strict=True) if pair[0].requires_grad]
            wanted = [x for x in inputs if x.requires_grad]
            if not (pairs and wanted):
                return [*results, *[None] * len(inputs)]
            ys, seeds = zip(*pairs, strict=True)
            found = iter(torch.autograd.grad(ys, wanted, seeds, allow_unused=True))
            return [*results, *[next(found) if x.requires_grad else None for x in inputs]]

        flat = [x for group in groups for x in group]
        for x, wanted in zip(self.weights + arguments, learn, strict=True):
            x.requires_grad_(wanted and signature.mode.grad)
        with torch.inference_mode(False), torch.set_grad_enabled(signature.mode.grad):
            first = symbols.trace(joint, flat, plain=False)
            if swap.gave_lengths:  # a number that was computed from one would be in the graph
                swap.base = _STAND_INS[1]
                if symbols.trace(joint, flat, plain=False).code != first.code:
                    raise Unfusable("what it does depends on the number of rows")
        for x in self.weights + arguments:
            x.requires_grad_(False)
        with torch.no_grad():
            pure = symbols.trace(torch.func.functionalize(first), flat, plain=False)
            if pure.graph.find_nodes(op="call_function", target=aten.copy_.default):
                raise Unfusable("it writes to a weight or an argument")
            self.module: GraphModule = symbols.trace(pure, flat)
        symbols.require_any_size()
        graph = self.module.graph
        self.inputs = regroup(graph.find_nodes(op="placeholder"), groups)
        outputs: Any = graph.find_nodes(op="output")[0].args[0]
        self.results, self.weight_gradients, self.gradients = regroup(
            outputs, [tangents, self.weights, arguments]
        )
        self.sparse = swap.sparse
        """The places of the weights that are sparse embeddings."""

    def bind(self, *groups: Sequence[Any]) -> dict[Node, Any]:
        """Pair the sizes, weights, arguments and offsets with their nodes."""
        return dict(zip(chain(*self.inputs[:4]), chain(*groups), strict=True))

    def values(self, slots: Sequence[Slot]) -> list[Tensor]:
        return [self.symbols.rows(self.sizes[slot.list_index], slot.type) for slot in slots]


def regroup(flat: Sequence[Any], like: Sequence[Sequence[Any]]) -> list[list[Any]]:
    items = iter(flat)
    return [[next(items) for _ in group] for group in like]


class _Swap(TorchFunctionMode):
    """Puts the graph's inputs in place of the real tensors that an operation closes over.

    `len` insists on an int, which would fix the number of rows. So it gets an unlikely number that
    stands in for the size, and that number is swapped back where it reaches a torch call.
    """

    def __init__(self) -> None:
        super().__init__()
        self.base, self.gave_lengths = _STAND_INS[0], False
        self.weights: list[Tensor] = []
        self.places: dict[int, tuple[int, Tensor]] = {}
        self.sparse: set[int] = set()

    def begin(self, sizes: Sequence[Any]) -> None:
        numbers = {x.node.expr: self.base + 2018 * i for i, x in enumerate(sizes)}
        self._numbers, self._sizes = numbers, {numbers[x.node.expr]: x for x in sizes}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__len__ and isinstance(args[0], FakeTensor) and args[0].dim():
            return self._length(args[0].shape[0])
        table = args[1] if func is F.embedding and kwargs["sparse"] else None
        args, kwargs = tree_map_only((Tensor, int, slice), self._swap, (args, kwargs or {}))
        if table is not None:
            if isinstance(table, FakeTensor):
                raise Unfusable("it has a sparse embedding of a computed table")
            self.sparse.add(self.places[id(table)][0])
            kwargs["sparse"] = False
        return func(*args, **kwargs)

    def _length(self, size: Any) -> int:
        if isinstance(size, int):
            return size
        number, self.gave_lengths = int(size.node.expr.subs(self._numbers)), True
        self._sizes[number] = size
        return number

    def _swap(self, x: Any) -> Any:
        if isinstance(x, slice):
            return slice(*tree_map_only(int, self._swap, (x.start, x.stop, x.step)))
        if isinstance(x, int) and not self.gave_lengths:
            return x
        if isinstance(x, int):
            multiples = (x // n * size for n, size in self._sizes.items() if x and x % n == 0)
            return self._sizes.get(x, next(multiples, x))
        if isinstance(x, FakeTensor):
            return x
        return self.weights[self.places.setdefault(id(x), (len(self.places), x))[0]]
