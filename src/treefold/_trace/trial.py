"""Find out by trial what a torch call does and how to batch it, with no rule for any one function.

Each way in `vectorise` is tried against the real function, in values and gradients, on made-up
numbers. If none agrees, the calls of a step run one at a time. A call whose result types depend on
its numbers cannot be recorded at all, and runs at once.

A real call's numbers could hide a wrong batching: they may be all zeros, all equal or NaN.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._device.random_state import RandomState
from treefold._ir.outcome import AT_ONCE, SINGLY, STATIC, VMAP, NeedsLoop, Outcome, find_views
from treefold._ir.rows import RowType, Slot
from treefold._ir.signature import Batch
from treefold._ir.structure import (
    Static,
    Structure,
    build,
    call_with,
    map_statics,
    statics,
    structure_of,
)
from treefold._torch.calls import Func, Kwargs
from treefold._torch.compare import close, gradients_of, uneven
from treefold._torch.facts import facts
from treefold._torch.internals import load_vmap_rules, operators_under_vmap, shares_memory, version
from treefold._torch.mode import current_mode
from treefold._trace.vectorise import aten_operator, run_batched, run_one, tensors_in

_MAX_MADE_UP = 2**20  # numbers in a shared tensor
_READ_LARGE_WEIGHTS = (F.linear, F.embedding, torch.matmul, Tensor.matmul)


def signed(x: Tensor, generator: torch.Generator) -> Tensor:
    return x.uniform_(-2, 2, generator=generator)


def positive(x: Tensor, generator: torch.Generator) -> Tensor:
    """Fill a tensor with numbers that `log`, `acos` and functions of probabilities take."""
    return x.uniform_(0.1, 0.9, generator=generator)


def tied(x: Tensor, _: torch.Generator) -> Tensor:
    return x.fill_(0.5)


class Distribution(NamedTuple):
    """A recipe for the numbers of a trial."""

    floats: Callable[[Tensor, torch.Generator], Tensor] | None
    """Fills a tensor of floats. None keeps the real call's."""
    integers_below: int | None = None
    """The bound of integers, which start at 0. None keeps the real call's, and its booleans."""

    def like(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Return a new leaf that has the type, strides and `requires_grad` of `x`."""
        is_float = x.is_floating_point() or x.is_complex()
        is_dense = x.layout == torch.strided and not (x.is_quantized or x.is_nested)
        if is_dense and is_float and self.floats:
            dtype = x.dtype if x.is_complex() or x.itemsize > 1 else torch.float32
            made = self.floats(torch.empty_like(x, dtype=dtype, device="cpu"), generator)
        elif is_dense and not is_float and self.integers_below:
            bound = 2 if x.dtype == torch.bool else self.integers_below
            made = torch.empty_like(x, device="cpu").random_(bound, generator=generator)
        else:
            made = x.detach().clone()
        return made.to(x.device, x.dtype).requires_grad_(x.requires_grad)


def _describe(result: object, dtype: torch.dtype | None = None) -> Structure:
    def leaf(x: object) -> Structure:
        return Slot(RowType(x.shape, dtype or x.dtype)) if isinstance(x, Tensor) else Static(x)

    return structure_of(result, leaf)


def _copy(x: Tensor, device: str | None, copy: bool = True) -> Tensor:
    return x.detach().to(device, copy=copy or x.is_inference()).requires_grad_(x.requires_grad)


def with_copies(
    structure: Structure, device: str | None = None, function: object = None
) -> Structure:
    """Return a call's structure with copies of the tensors that calls share.

    Where `function` surely only reads them, they share their memory instead, since a vocabulary's
    weight can be far larger than all of a batch's values.
    """
    options = build(structure, repeat(None))[0]
    writes = any(options.get(name) is not None for name in ("out", "max_norm"))
    copy = writes or function not in _READ_LARGE_WEIGHTS
    return map_statics(lambda x: _copy(x, device, copy) if isinstance(x, Tensor) else x, structure)


class _Trial:
    """Copies of one call's tensors, so that trying it changes nothing and fires no hook."""

    def __init__(
        self, structure: Structure, rows: Sequence[Tensor], device: str | None, function: object
    ) -> None:
        self.structure = with_copies(structure, device, function)
        self.leaves = [_copy(x, device) for x in rows]
        self.rows = [x.clone() for x in self.leaves]  # which may be written to
        self.statics = tensors_in(statics(self.structure))


def examine(
    function: Func,
    structure: Structure,
    rows: Sequence[Tensor],
    device: torch.device,
    only_vmap: bool = False,
) -> Outcome:
    """Find what a call does and how to batch it. `rows` are its stacked arguments.

    With `only_vmap`, the method is `VMAP` or else `AT_ONCE`.
    """
    if not rows or any(isinstance(x, torch.Generator) for x in statics(structure)):
        return Outcome(Static(None), method=AT_ONCE)
    if facts(function).asks_sign and (rows[0].is_complex() or rows[0].is_floating_point()):
        raise NeedsLoop(
            f"{function.__name__} is asked of a pending value, which does not know the answer. "
            "Call resolve_conj() or resolve_neg() without asking."
        )
    trial, random_state = _Trial(structure, rows, None, function), _torch_generators(device)
    kwargs, *args = build(trial.structure, iter(trial.rows))
    before = list(map(version, trial.rows + trial.statics))
    result = function(*args, **kwargs)
    random = _torch_generators(device) != random_state

    if list(map(RowType.of, trial.rows)) != list(map(RowType.of, rows)):
        raise RuntimeError(
            "the shape of a pending value cannot change in place. Assign the result of the same "
            "call without its underscore, as in x = x.unsqueeze(0)."
        )
    written = [version(x) != n for x, n in zip(trial.rows + trial.statics, before, strict=True)]
    overwrites = tuple(i for i in range(len(rows)) if written[i])
    pairs = zip(trial.rows, rows, written, strict=False)
    if any(not counted and _differs(x, original) for x, original, counted in pairs):
        raise NeedsLoop("they make a call that writes to a computed value without counting that")
    originals = tensors_in(statics(structure))
    for x, original, counted in zip(trial.statics, originals, written[len(rows) :], strict=True):
        if counted or _differs(x, original):  # BatchNorm's statistics keep no count
            is_target = any(x is y for y in tensors_in([args[:1], kwargs.get("out")]))
            return Outcome(Static(None), (STATIC,) * is_target, method=AT_ONCE)

    same = bool(args) and isinstance(result, Tensor) and result is args[0]
    same &= not facts(function).resolves_sign  # in a loop, its argument may be a lazy view
    results = None if same and overwrites else result
    tensors = tensors_in(results)
    views = find_views(tensors, trial.rows, trial.statics)
    outcome = Outcome(_describe(results), overwrites, views, same, AT_ONCE)
    if not all(x.layout == torch.strided and x.device == rows[0].device for x in tensors):
        return outcome
    expected = tensors + [trial.rows[slot] for slot in overwrites]
    if expected and not _couples_rows(function, args, kwargs, trial):
        types = list(map(RowType.of, expected))
        # A random call stays whole: draws cannot be compared, and a GRU's parts lack its dropout.
        for method in _methods(function, random or only_vmap):
            batched = outcome._replace(method=method)
            with suppress(Exception):
                if _passes(function, batched, _pairs(function, trial, outcome, types)):
                    return batched
    if only_vmap:
        return outcome
    with suppress(Exception):  # without numbers, only a call whose types are fixed can run
        blank = _Trial(structure, rows, "meta", None)
        found = call_with(function, blank.structure, blank.rows)
        # Autocast passes over the meta device, so only the shapes can be compared.
        if _describe(found, torch.bool) == _describe(result, torch.bool):
            return outcome._replace(method=SINGLY)
    return outcome


def _torch_generators(device: torch.device) -> dict[torch.device, bytes]:
    """Return the state of torch's generators only. Any thread may move Python's or NumPy's."""
    return RandomState.capture(device).devices


def _differs(x: Tensor, original: Tensor) -> bool:
    comparable = x.layout == torch.strided and not x.is_meta and not shares_memory(x, original)
    return comparable and not torch.allclose(x, original, rtol=0, atol=0, equal_nan=True)


class _Pair(NamedTuple):
    """Two calls to try a batching on, and their results when they are made one at a time."""

    structure: Structure
    calls: list[list[Tensor]]
    expected: list[Tensor]
    random: bool

    def batch(self, rows: Sequence[int] = (0, 1)) -> Batch:
        return Batch(len(rows), _stacked([self.calls[row] for row in rows]))


def _stacked(rows: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    with current_mode()._replace(grad=True).entered():
        return [torch.stack(column) for column in zip(*rows, strict=True)]


def _pairs(
    function: Func, trial: _Trial, outcome: Outcome, types: list[RowType]
) -> Iterator[_Pair]:
    """Make the calls on which a batching must agree, one pair at a time to save memory."""
    generator, device = torch.Generator().manual_seed(0), trial.leaves[0].device

    def make(numbers: Distribution, shared: Distribution | None = None) -> _Pair | None:
        with suppress(Exception):  # The function need not take these numbers.
            structure = map_statics(partial(_shared, shared or numbers, generator), trial.structure)
            calls = [[numbers.like(x, generator) for x in trial.leaves] for _ in range(2)]
            before = _torch_generators(device)
            results = [run_one(function, structure, outcome, current_mode(), [*x]) for x in calls]
            if all(list(map(RowType.of, x)) == types for x in results):
                random = _torch_generators(device) != before
                return _Pair(structure, calls, _stacked(results), random)
        return None

    # Integers beside floats are mostly indices, and another library's kernel may not check those.
    has_floats = any(x.is_floating_point() for x in trial.leaves + trial.statics)
    module = str(getattr(function, "__module__", ""))
    is_foreign = module.startswith("torch._ops.") and module != "torch._ops.aten"
    is_unchecked = is_foreign or facts(function).trusts_lengths
    bounds = [None] if is_unchecked else [2, None] if has_floats else [100, 2, None]
    tells_enough = False
    for choices in [Distribution(signed, bound) for bound in bounds], [Distribution(positive)]:
        if pair := next(filter(None, map(make, choices)), None):
            tells_enough |= not any(x.isnan().any() for x in pair.expected)
            yield pair
            del pair
    if not tells_enough:  # The function's domain is narrow, as that of `cholesky` is.
        if not (pair := make(Distribution(None))):
            raise RuntimeError("the call cannot be repeated")
        yield pair
    # At a tie, `vmap` may share out the gradient of `max` in another way.
    if (
        has_floats
        and torch.is_grad_enabled()
        and (pair := make(Distribution(tied), Distribution(positive)))
    ):
        yield pair


def _shared(numbers: Distribution, generator: torch.Generator, x: object) -> object:
    """Make up an argument that the calls share, unless it is too large to have another of."""
    if not isinstance(x, Tensor) or x.numel() > _MAX_MADE_UP:
        return x
    # Shared integers are often lengths or offsets, which not every kernel checks.
    return (numbers if x.dtype == torch.bool else Distribution(numbers.floats)).like(x, generator)


def _passes(function: Func, outcome: Outcome, pairs: Iterator[_Pair]) -> bool:
    first = next(pairs)
    if _loops(function, outcome, first) or not _agrees(function, outcome, first):
        return False
    del first
    return all(map(partial(_agrees, function, outcome), pairs))


def _loops(function: Func, outcome: Outcome, pair: _Pair) -> bool:
    """Tell whether `vmap` lacks a rule, and so runs more operators for more rows."""
    load_vmap_rules()
    run = partial(run_batched, function, pair.structure, outcome, current_mode())
    few, more = (operators_under_vmap(partial(run, pair.batch(x))) for x in ([0, 1], [0, 1, 0]))
    return more > few


def _couples_rows(function: Func, args: list[object], kwargs: Kwargs, trial: _Trial) -> bool:
    """Tell whether `vmap` would mix the calls' rows in a way that a trial could miss."""
    if facts(function).takes_strides:  # it would count from the batch's start
        return True
    if function not in (F.embedding, torch.embedding):
        return False
    table = args[function is F.embedding]
    by_frequency = kwargs.get("scale_grad_by_freq") or args[3:4] == [True]
    return bool(by_frequency) or any(table is x for x in trial.rows)


def _methods(function: Func, whole: bool) -> Iterator[str]:
    """Yield `VMAP`, and then the overloads to decompose unless the call must stay `whole`."""
    yield VMAP
    if not whole:
        yield from getattr(aten_operator(function), "overloads", list)()


def _agrees(function: Func, outcome: Outcome, pair: _Pair) -> bool:
    """Tell whether a batch of the two calls gives their results and gradients."""
    mode, expected = current_mode(), pair.expected
    actual = run_batched(function, pair.structure, outcome, mode, pair.batch())
    if list(map(RowType.of, actual)) != list(map(RowType.of, expected)):
        return False
    if pair.random:
        return outcome.method == VMAP
    inputs = tensors_in([pair.calls, statics(pair.structure)]) if mode.grad else []
    gradients = [gradients_of(results, inputs, uneven) for results in (actual, expected)]
    near = partial(close, through=list({x.dtype: x for x in (*expected, *inputs)}.values()))
    return all(map(near, actual, expected)) and all(map(near, *gradients))
