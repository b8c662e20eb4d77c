"""Compare ways of taking the same training step: check that they agree, time them, print a table.

Nothing here knows about a model. A benchmark supplies contenders and batches of examples.
"""

import argparse
import gc
import importlib.util
import itertools
import operator
import os
import random
import statistics
import sys
import time
import tracemalloc
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from treefold._device.transfers import HOST
from treefold._run.products import linear
from treefold._tuning import counts, thresholds

Batch = Sequence[Any]
Times = dict[str, list[float]]  # seconds; the same position is the same batch

SLOW_TURNS = 3
SETTLING = 3.0
"""The seconds for which treefold runs before it is timed, in which it compiles what runs often."""


@dataclass(frozen=True, slots=True)
class Contender:
    """One way to take a training step.

    Attributes:
        step: Runs forward and backward on a list of prepared examples. Only this is timed.
        gradients: The last step's, dense and by parameter name. None for a mere lower bound,
            which computes no loss and is left out of the check.
        reset: Clears the gradients.
        prepare: What may be cached for one example. It never sees a batch, as those are
            shuffled anew in every epoch.
        slow: Take only `SLOW_TURNS` turns.
        forward: The step without its backward pass, for `inference`.
    """

    step: Callable[[Batch], float]
    gradients: Callable[[], dict[str, Tensor]] | None = None
    reset: Callable[[], None] = lambda: None
    prepare: Callable[[Any], Any] = lambda example: example
    slow: bool = False
    forward: Callable[[Batch], float] | None = None


@dataclass(frozen=True, slots=True)
class Peak:
    """The most bytes alive at once: in tensors, and in those and Python's heap together."""

    tensors: int
    total: int


class Disagreement(Exception):
    """Two contenders do not compute the same thing, so their times cannot be compared."""


class MissingPeer(Exception):
    """A contender needs a library that is not installed."""


def require(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise MissingPeer(f'{module} is not installed; pip install ".[benchmarks]"')


def torch_contender(model: nn.Module, loss: Callable[[Batch], Tensor], **options: Any) -> Contender:
    """The contender that differentiates `loss` with respect to `model`'s parameters."""

    def step(batch: Batch) -> float:
        total = loss(batch)
        total.backward()
        return total.item()

    def gradients() -> dict[str, Tensor]:
        return {
            name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense().clone()
            for name, p in model.named_parameters()
        }

    def forward(batch: Batch) -> float:
        return loss(batch).item()

    return Contender(step, gradients, model.zero_grad, forward=forward, **options)


def inference(contender: Contender) -> Contender:
    """The contender's forward pass alone, under `no_grad`. Only its loss can be checked."""
    if contender.forward is None:
        raise ValueError("this contender has no separate forward pass")
    gradients = None if contender.gradients is None else dict
    return replace(contender, step=torch.no_grad()(contender.forward), gradients=gradients)


def check_agreement(
    contenders: Mapping[str, Contender], reference: str, batch: Batch, tolerance: float = 1e-4
) -> dict[str, float]:
    """Raise unless the loss and every element of every gradient match the reference's.

    Returns each checked contender's largest error. Errors are relative to a tensor's largest
    element, since a sum that nearly cancels has no accurate digits of its own.
    """
    expected = _outcome(contenders[reference], batch)
    if expected is None:
        raise ValueError(f"{reference} has no gradients, so it cannot be the reference")
    worst: dict[str, float] = {}
    for name, contender in contenders.items():
        if name == reference or (actual := _outcome(contender, batch)) is None:
            continue
        for what in expected | actual:
            complaint = f"{name} and {reference} disagree on {what}"
            got, want = actual.get(what), expected.get(what)
            if got is None or want is None or got.shape != want.shape:
                raise Disagreement(f"{complaint}: it is missing from one, or has another shape")
            error = float((got - want).abs().max() / want.abs().max().clamp(min=1e-30))
            if not error <= tolerance:  # NaN fails too
                raise Disagreement(f"{complaint}: relative error {error:.1e}, over {tolerance:.0e}")
            worst[name] = max(worst.get(name, 0.0), error)
    return worst


def _outcome(contender: Contender, batch: Batch) -> dict[str, Tensor] | None:
    if contender.gradients is None:
        return None
    contender.reset()
    loss = contender.step([*map(contender.prepare, batch)])
    gradients = {f"the gradient of {name}": g for name, g in contender.gradients().items()}
    return {"the loss": torch.tensor(loss), **gradients}


def take_turns(
    contenders: Mapping[str, Contender],
    batches: Sequence[Batch],
    warm_up: int,
    clock: Callable[[], float] = time.perf_counter,
) -> Times:
    """Time every contender on one batch before the next, so that all meet the same machine.

    The first `warm_up` batches are not timed. A contender that uses treefold repeats them for
    `SETTLING` seconds. As in training, no timed batch comes twice, and the garbage collector stays
    on.
    """
    prepared = {
        name: [[*map(contender.prepare, batch)] for batch in batches]
        for name, contender in contenders.items()
    }
    times: Times = {name: [] for name in contenders}
    rng = random.Random(0)
    for turn in range(len(batches)):
        for name, contender in contenders.items() if 0 < warm_up == turn else ():
            if not contender.slow:
                settle(contender, prepared[name][:warm_up])
        # In a fixed order, each would always inherit the same neighbour's cache and heap.
        for name in rng.sample(list(contenders), len(contenders)):
            contender = contenders[name]
            if contender.slow and not warm_up - 1 <= turn < warm_up + SLOW_TURNS:
                continue
            contender.reset()
            start = clock()
            contender.step(prepared[name][turn])
            if turn >= warm_up:
                times[name].append(clock() - start)
    return times


def settle(contender: Contender, batches: Sequence[Batch]) -> None:
    """Repeat some prepared batches for `SETTLING` seconds, if they go through treefold."""
    stop, before = time.thread_time() + SETTLING, replace(counts)
    for batch in itertools.cycle(batches):
        if time.thread_time() >= stop:
            return
        contender.reset()
        contender.step(batch)
        if counts == before:
            return


@contextmanager
def without_onednn() -> Iterator[None]:
    """Make treefold leave to torch the products that it would give to oneDNN."""
    before, thresholds.prefers_onednn = thresholds.prefers_onednn, False
    try:
        yield
    finally:
        thresholds.prefers_onednn = before


def gains_without_onednn(
    contenders: Mapping[str, Contender],
    reference: str,
    batches: Sequence[Batch],
    clock: Callable[[], float],
) -> dict[str, float]:
    """Return the speeds over a reference of contenders that are warm already.

    The batches must be new to them, since one that comes twice finds its sizes in their caches.
    """
    with without_onednn():
        times = take_turns(contenders, batches, 0, clock)
    return {name: ratio(times, reference, name) for name in contenders}


def floor_seconds(step: Callable[[], object], device: torch.device) -> float:
    """Return how long a step's matrix products would take at the machine's best rate."""
    aten = torch.ops.aten
    with_vectors = {
        aten.mv: lambda matrix, *_, **__: 2 * matrix.numel(),
        aten.addmv: lambda _, matrix, *__, **___: 2 * matrix.numel(),
    }
    # The fused kernels for attention and recurrent layers hide their products.
    with (
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False),
        torch.backends.cudnn.flags(enabled=False),
        FlopCounterMode(display=False, custom_mapping=with_vectors) as counter,
    ):
        step()
    return counter.get_total_flops() / _best_rate(device)


@cache
@torch.no_grad()
def _best_rate(device: torch.device) -> float:
    """Return the most operations a second that a large product reaches, in torch or in treefold."""
    x, now, times = torch.randn(1024, 1024, device=device), clock(device), []
    for multiply in [torch.mm, linear] * 10:
        start = now()
        multiply(x, x)
        times.append(now() - start)
    return 2 * len(x) ** 3 / min(times)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def add_machine_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--threads", type=positive, default=1, help="for PyTorch (default: 1)")
    add("--device", type=torch.device, default="cpu", help="such as cuda (default: cpu)")


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Return a block in which programs make their tensors on a device. On the CPU it is free."""
    return nullcontext() if device.type == "cpu" else device


def moved(examples: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(device), examples)


def clock(device: torch.device = HOST) -> Callable[[], float]:
    """Return a clock. One thread's own time leaves out whatever else the machine is running."""

    def synchronised_perf_counter() -> float:
        torch.get_device_module(device).synchronize()
        return time.perf_counter()

    if device.type != "cpu":
        return synchronised_perf_counter
    return time.thread_time if torch.get_num_threads() == 1 else time.perf_counter


def ratio(times: Times, name: str, other: str) -> float:
    """`name`'s time over `other`'s: the median over the turns that both took."""
    return statistics.median(a / b for a, b in zip(times[name], times[other], strict=False))


def peak_memory(contender: Contender, batch: Batch) -> Peak:
    """Measure one step of a contender that runs on PyTorch's CPU.

    It counts the most bytes alive during the step, gradients included, beyond what was alive before
    it. Tensors are seen by torch's profiler, and Python's objects and NumPy's arrays by
    `tracemalloc`. Neither sees autograd's C++ nodes or the workspaces of BLAS.
    """
    prepared = [*map(contender.prepare, batch)]

    def clear() -> None:
        contender.reset()
        gc.collect()

    contender.step(prepared)  # what is done only once is no part of a step
    clear()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        python = _python_allocations(lambda: contender.step(prepared))
        clear()  # while it watches, or the profiler would remember these blocks as alive
    events = profile.kineto_results.events()
    tensors = [(x.start_ns(), x.nbytes()) for x in events if x.name() == "[memory]"]
    return Peak(_highest(tensors), _highest(tensors + python))


def _python_allocations(run: Callable[[], object]) -> list[tuple[int, int]]:
    """When Python's heap changed and by how much, as seen at every call and return."""
    times, sizes = array("q"), array("q")

    def sample(*_: object) -> None:
        times.append(time.time_ns())
        sizes.append(tracemalloc.get_traced_memory()[0] - 2 * sys.getsizeof(times))

    tracemalloc.start()
    sys.setprofile(sample)
    try:
        run()
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
    return list(zip(times, map(operator.sub, sizes, [0, *sizes]), strict=True))


def _highest(changes: list[tuple[int, int]]) -> int:
    in_order = sorted(changes, key=operator.itemgetter(0))
    return max(itertools.accumulate((size for _, size in in_order), initial=0))


def time_table(times: Times, reference: str) -> str:
    rows = [["", "ms", f"Speed over {reference}"]]
    for name, seconds in times.items():
        rows.append([name, milliseconds(seconds), f"{ratio(times, reference, name):.2f}x"])
    return table(rows)


def milliseconds(seconds: Sequence[float]) -> str:
    return f"{1e3 * statistics.median(seconds):.1f}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table whose columns line up. The first row is its header."""
    first, *widths = (max(*map(len, column), 3) for column in zip(*rows, strict=True))
    lines = [[name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in rows]
    rule = "|".join(["-" * (first + 2), *["-" * (n + 1) + ":" for n in widths]])
    header, *body = (f"| {' | '.join(x)} |" for x in lines)
    return "\n".join([header, f"|{rule}|", *body])
