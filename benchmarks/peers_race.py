"""Race ways of doing one task, and make the rows that every task of `peers.py` has."""

import itertools
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import harness
import torch
import torch.nn.functional as F
from harness import Batch
from torch import Tensor, nn

STAR = "treefold"
Result = (
    Tensor | list[list[int]] | None
)  # numbers, the tokens for each prompt, or a floor's nothing


@dataclass(frozen=True, slots=True)
class Row:
    """One way to do a turn's work.

    Attributes:
        run: Maps what `ahead` gave to the result. Only this is timed.
        ahead: Does what this row is granted for free. By default it passes the inputs on.
    """

    run: Callable[[Any], Result]
    ahead: Callable[[Batch], Any] = lambda inputs: inputs


def chunks(items: Batch, size: int) -> list[Batch]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def optional(only: str, names: Sequence[str], make: Callable[[], Sequence[Row]]) -> dict[str, Row]:
    """Give a peer's rows these names, unless none is wanted or the peer cannot be loaded."""
    if not any(re.search(only, name) for name in names):
        return {}
    try:
        return dict(zip(names, make(), strict=True))
    except Exception as error:
        print(f"{' and '.join(names)} left out: {error!r:.300}", flush=True)
        return {}


def with_and_without_dnn(name: str, run: Callable[[Batch], Result]) -> dict[str, Row]:
    """Make a row for `run`, and another in which treefold does without oneDNN."""
    return {name: Row(run), f"{name}, without oneDNN": Row(harness.without_onednn()(run))}


def dnn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


PRODUCTS = {"MKL": F.linear, "oneDNN": dnn_linear}


def floor(weights: Iterable[Tensor], library: str, train: bool) -> Callable[[Iterable[int]], None]:
    """Make a function that multiplies each of the [out, in] weights by each given number of rows.

    In training it also does two products as large as those of the backward pass.
    """
    weights = [weight.detach().contiguous() for weight in weights]
    product, noise = PRODUCTS[library], torch.randn(1 << 23)

    def run(counts: Iterable[int]) -> None:
        for count in counts:
            for weight in weights:
                x = noise[: count * weight.shape[1]].view(count, -1)
                y = product(x, weight)
                if train:
                    product(y, weight.view(weight.shape[::-1]))
                    product(y.view(-1, count), x.view(-1, count))

    return run


def gradient(model: nn.Module, losses: Iterable[Tensor]) -> Tensor:
    """Run backward through each loss in turn, and give a sample of the summed gradients."""
    model.zero_grad()
    for loss in losses:
        loss.backward()
    return torch.cat([p.grad.flatten()[:4096] for p in model.parameters() if p.grad is not None])


def difference(expected: Sequence[Result], actual: Sequence[Result]) -> str:
    """Give the largest relative error over the turns, or how many prompts got other tokens."""
    if expected[0] is None or actual[0] is None:
        return "-"
    turns = list(zip(expected, actual, strict=True))
    if isinstance(expected[0], Tensor):
        errors = [(want - got).abs().max() / want.abs().max() for want, got in turns]
        return f"{float(torch.stack(errors).max()):.0e}"
    differing = [a != b for want, got in turns for a, b in zip(want, got, strict=True)]
    return f"{sum(differing)}/{len(differing)}"


def race(rows: Mapping[str, Row], turns: Sequence[Batch], only: str) -> str:
    """Time treefold's row and those that match `only`, and give the table."""
    results: dict[str, list[Result]] = {
        name: [] for name in rows if name == STAR or re.search(only, name)
    }
    times: harness.Times = {name: [] for name in results}
    now = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    # `harness.take_turns` shuffles. Here treefold's row must meet each turn's sizes before the
    # other rows and the floors do, or they would fill treefold's and oneDNN's caches for it.
    for inputs, name in itertools.product(turns, times):
        if name not in results:
            continue
        try:
            prepared, start = rows[name].ahead(inputs), now()
            results[name].append(rows[name].run(prepared))
            times[name].append(now() - start)
            if inputs is turns[0] and name.startswith(STAR):
                harness.settle(harness.Contender(rows[name].run), [prepared])
        except Exception as error:
            if name == STAR:
                raise
            print(f"{name} failed: {error!r:.300}", flush=True)
            del results[name]
    warm = {name: seconds[1:] for name, seconds in times.items()}
    expected = next(iter(results.values()))
    lines = [
        [
            name,
            f"{times[name][0]:.2f}",
            f"{1e3 * statistics.median(warm[name]):.1f}",
            f"{harness.ratio(warm, name, STAR):.2f}x",
            difference(expected, actual),
        ]
        for name, actual in results.items()
    ]
    return harness.table(
        [["", "First turn, s", "ms", "treefold's speed over it", "Differs by"], *lines]
    )
