"""Compare ways of taking the same training step: check that they agree, time them, print a table.

Nothing here knows about a model. A benchmark supplies contenders and batches of examples.
"""

import gc
import importlib.util
import itertools
import os
import random
import statistics
import time
import tracemalloc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Batch = Sequence[Any]
Times = dict[str, list[float]]  # seconds; the same position is the same batch and round

SLOW_TURNS = 3

MEMORY_METHOD = (
    "The most bytes alive during one step on the first batch, gradients included, beyond what\n"
    "was alive before it: tensors from the PyTorch profiler's allocation events, Python objects\n"
    "and NumPy arrays from tracemalloc. Neither sees autograd's C++ nodes or BLAS workspaces.\n"
    "The two may peak at different moments, so their sum is an upper bound on the joint peak."
)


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
    """

    step: Callable[[Batch], float]
    gradients: Callable[[], dict[str, Tensor]] | None = None
    reset: Callable[[], None] = lambda: None
    prepare: Callable[[Any], Any] = lambda example: example
    slow: bool = False


@dataclass(frozen=True, slots=True)
class Peak:
    """The most bytes alive in each heap. The two may peak at different moments."""

    tensors: int
    python: int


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

    return Contender(step, gradients, model.zero_grad, **options)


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
    rounds: int,
    clock: Callable[[], float] = time.perf_counter,
) -> Times:
    """Time every contender on one batch before the next, so that all meet the same machine.

    An untimed round comes first. The garbage collector stays on, as it does in training.
    """
    prepared = {
        name: [[*map(contender.prepare, batch)] for batch in batches]
        for name, contender in contenders.items()
    }
    for name, contender in contenders.items():
        for batch in prepared[name][: 1 if contender.slow else None]:
            contender.reset()
            contender.step(batch)

    times: Times = {name: [] for name in contenders}
    rng = random.Random(0)
    for turn in range(rounds * len(batches)):
        # In a fixed order, each would always inherit the same neighbour's cache and heap.
        for name in rng.sample(list(contenders), len(contenders)):
            contender, batch = contenders[name], prepared[name][turn % len(batches)]
            if contender.slow and turn >= SLOW_TURNS:
                continue
            contender.reset()
            start = clock()
            contender.step(batch)
            times[name].append(clock() - start)
    return times


def ratio(times: Times, name: str, other: str) -> float:
    """`name`'s time over `other`'s: the median over the turns that both took."""
    return statistics.median(a / b for a, b in zip(times[name], times[other], strict=False))


def peak_memory(contender: Contender, batch: Batch) -> Peak:
    """Measure one step of a contender that runs on PyTorch's CPU; see `MEMORY_METHOD`."""
    prepared = [*map(contender.prepare, batch)]

    def clear() -> None:
        contender.reset()
        gc.collect()

    contender.step(prepared)  # what is done only once is no part of a step
    clear()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        contender.step(prepared)
        clear()  # while it watches, or the profiler would remember these blocks as alive
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    tensors = max(itertools.accumulate((event.nbytes() for event in events), initial=0))

    tracemalloc.start()
    try:
        contender.step(prepared)
        return Peak(tensors, tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


def time_table(times: Times, reference: str) -> str:
    rows = [["", "median ms", f"time / {reference}", "speed-up", "steps"]]
    for name, seconds in times.items():
        ms, relative = 1e3 * statistics.median(seconds), ratio(times, name, reference)
        rows.append(
            [name, f"{ms:.1f}", f"{relative:.2f}", f"{1 / relative:.2f}x", str(len(seconds))]
        )
    return table(rows)


def memory_table(peaks: Mapping[str, Peak], reference: str) -> str:
    totals = {name: peak.tensors + peak.python for name, peak in peaks.items()}
    rows = [["peak MiB", "tensors", "Python", "sum", f"sum / {reference}"]]
    for name, peak in peaks.items():
        sizes = (f"{size / 2**20:.1f}" for size in (peak.tensors, peak.python, totals[name]))
        rows.append([name, *sizes, f"{totals[name] / totals[reference]:.2f}"])
    return table(rows)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned text, with the first column to the left and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "   ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )
