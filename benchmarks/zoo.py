"""Time a training step of models whose examples differ in size, against a loop and hand batching.

A step is forward and backward, on fresh examples. Nothing is timed until all
contenders agree with the loop. `--long` and `--first` measure the other things that a user meets.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import harness
import torch
import zoo_models
from harness import Batch, Contender, positive
from torch import Tensor, nn
from zoo_models import ZOO

import treefold as td

WARM_UP = 2
BRANCHING = ("bilstm_crf", "mixture_of_experts", "greedy_decoder", "adaptive_ode")
"""These loop or branch on a size or a value, so they cannot be traced whole."""


def ways(model: Any) -> dict[str, Callable[[Batch], Tensor]]:
    return {
        "loop": lambda batch: torch.stack(list(map(model, batch))),
        "by_hand": model.by_hand,
        "wrapped": td.autobatch(model),
    }


def contenders(model: nn.Module) -> dict[str, Contender]:
    return {
        name: harness.torch_contender(model, lambda batch, run=run: run(batch).square().mean())
        for name, run in ways(model).items()
    }


def require_agreement(name: str) -> None:
    """In float64, since some gradients are zero but for rounding."""
    torch.set_default_dtype(torch.float64)
    try:
        model, batch = ZOO[name](8, 0)
        outcomes = {}
        for way, run in ways(model).items():
            result = run(batch)
            outcomes[way] = (
                result,
                torch.autograd.grad(
                    result.square().sum(), [*model.parameters()], materialize_grads=True
                ),
            )
            torch.testing.assert_close(
                outcomes[way], outcomes["loop"], msg=f"{way} differs on {name}"
            )
    finally:
        torch.set_default_dtype(torch.float32)


def measure(name: str, options: argparse.Namespace) -> tuple[list[str], list[float]]:
    """Return a model's times, and treefold's speeds and memory, in the order of the table."""
    require_agreement(name)
    size, turns, device = options.batch_size, 2 * options.steps + WARM_UP, options.device
    model, examples = ZOO[name](size * turns, 1)
    batches = [harness.moved(examples[i * size : (i + 1) * size], device) for i in range(turns)]
    own = contenders(model.to(device))
    batches, others = batches[options.steps :], batches[: options.steps]
    clock = harness.clock(device)
    with harness.on_device(device):
        times = harness.take_turns(own, batches, WARM_UP, clock)
        pair = {x: own[x] for x in ("by_hand", "wrapped")}
        without = harness.gains_without_onednn(pair, "by_hand", others, clock)["wrapped"]
        floor = harness.floor_seconds(partial(own["loop"].step, batches[-1]), device)
    ratios = [*[harness.ratio(times, x, "wrapped") for x in ("loop", "by_hand")], without]
    if device.type == "cpu":
        peaks = [harness.peak_memory(own[x], batches[-1]).total for x in ("wrapped", "by_hand")]
        ratios.append(peaks[0] / peaks[1])
    return [harness.milliseconds(x) for x in (times["wrapped"], [floor])], ratios


def speeds(names: Sequence[str], options: argparse.Namespace) -> str:
    found = {}
    for name in names:
        found[name] = times, ratios = measure(name, options)
        print(name, *times, *[f"{x:.2f}" for x in ratios], file=sys.stderr)  # if it is cut short
    for title, chosen in ("Geometric mean", names), ("The four that branch", BRANCHING):
        if set(chosen) <= set(names):
            columns = zip(*[found[x][1] for x in chosen], strict=True)
            found[title] = ["", ""], list(map(statistics.geometric_mean, columns))
    header = ["", "ms", "Floor, ms", "Over the loop", "Over hand batching", "Without oneDNN"]
    rows = [header + ["Memory"] * (options.device.type == "cpu")]
    for name, (times, ratios) in found.items():
        if not (options.summary and name in names):
            gains, memory = [f"{x:.2f}x" for x in ratios[:3]], [f"{x:.2f}" for x in ratios[3:]]
            rows.append([name, *times, *gains, *memory])
    return harness.table(rows)


def with_one_long(name: str, size: int) -> tuple[nn.Module, list[Any]]:
    """Examples of length 10, and one of 1,000. Position tables are made long enough."""
    model, draw_size = ZOO[name](0, 0)[0], zoo_models.draw_size
    if isinstance(position := getattr(model, "position", None), nn.Embedding):
        model.position = nn.Embedding(1000, position.embedding_dim)
    elif position is not None:
        model.position = nn.Parameter(torch.randn(1000, position.shape[1]))
    examples = []
    try:
        for index in range(size):
            zoo_models.draw_size = lambda *_, index=index: (
                1000 if index == size // 2 else draw_size(8, 12)
            )
            examples.append(model.draw())
    finally:
        zoo_models.draw_size = draw_size
    return model, examples


def long_example(names: Sequence[str], options: argparse.Namespace) -> str:
    rows = [["Over the loop's", "Time", "Memory"]]
    for name in names:
        model, batch = with_one_long(name, options.batch_size)
        own = {way: x for way, x in contenders(model).items() if way != "by_hand"}
        times = harness.take_turns(own, [batch] * (WARM_UP + 3), WARM_UP, time.thread_time)
        peaks = {way: harness.peak_memory(x, batch).total for way, x in own.items()}
        ratios = harness.ratio(times, "wrapped", "loop"), peaks["wrapped"] / peaks["loop"]
        rows.append([name, *[f"{x:.2f}" for x in ratios]])
    return harness.table(rows)


def first_step(name: str, way: str, size: int) -> float:
    torch.set_num_threads(1)
    model, batch = ZOO[name](size, 0)
    contender, start = contenders(model)[way], time.perf_counter()
    contender.step(batch)
    return time.perf_counter() - start


def first_steps(names: Sequence[str], options: argparse.Namespace) -> str:
    rows = [["Seconds", "loop", "wrapped"]]
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name in names:
            jobs = [pool.submit(first_step, name, way, options.batch_size) for way in rows[0][1:]]
            rows.append([name, *[f"{job.result():.2f}" for job in jobs]])
    return harness.table(rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"any of {', '.join(ZOO)} (default: all)")
    add("--batch-size", type=positive, default=64, help="(default: 64)")
    add("--steps", type=positive, default=15, help="(default: 15)")
    add("--summary", action="store_true", help="print only the means")
    harness.add_machine_options(parser)
    add("--long", action="store_true", help="one example is 100 times as long as the others")
    add("--first", action="store_true", help="the first step of a new process")
    options = parser.parse_args(argv)
    if unknown := set(options.names) - set(ZOO):
        parser.error(f"no such model: {', '.join(unknown)}")
    torch.set_num_threads(options.threads)
    table = long_example if options.long else first_steps if options.first else speeds
    print(table(options.names or list(ZOO), options))


if __name__ == "__main__":
    main()
