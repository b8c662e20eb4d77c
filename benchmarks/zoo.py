"""Time a training step of models whose examples differ in size, against a loop and hand batching.

A step is forward and backward, on one thread and on fresh examples. Nothing is timed until all
contenders agree with the loop. `--long` and `--first` measure the other things that a user meets.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import harness
import torch
import zoo_models
from harness import Batch, Contender
from sst import positive
from torch import Tensor, nn
from zoo_models import ZOO

import treefold as td

WARM_UP = 2
BRANCHING = ("bilstm_crf", "mixture_of_experts", "greedy_decoder", "adaptive_ode")
"""These loop or branch on a size or a value, so they cannot be traced whole."""


def ways(model: Any, fuse: bool | None = None) -> dict[str, Callable[[Batch], Tensor]]:
    return {
        "loop": lambda batch: torch.stack(list(map(model, batch))),
        "by_hand": model.by_hand,
        "traced": td.autobatch(td.traced(model), fuse=fuse),
        "unmarked": td.autobatch(model, fuse=fuse),
    }


def contenders(
    model: nn.Module, names: Sequence[str] = (), fuse: bool | None = None
) -> dict[str, Contender]:
    return {
        name: harness.torch_contender(model, lambda batch, run=run: run(batch).square().mean())
        for name, run in ways(model, fuse).items()
        if name in names or not names
    }


def require_agreement(name: str, fuse: bool | None = None) -> None:
    """In float64, since some gradients are zero but for rounding."""
    torch.set_default_dtype(torch.float64)
    try:
        model, batch = ZOO[name](8, 0)
        outcomes = {}
        for way, run in ways(model, fuse).items():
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


def speeds(names: Sequence[str], options: argparse.Namespace) -> str:
    rows = [["", "loop ms", "by_hand ms", "over by_hand", "over loop", "td.traced, over loop"]]
    rows[0].append("memory over by_hand's")
    found = {}
    for name in names:
        require_agreement(name, options.fuse)
        size, turns = options.batch_size, options.steps + WARM_UP
        model, examples = ZOO[name](size * turns, 1)
        batches = [examples[i * size : (i + 1) * size] for i in range(turns)]
        own = contenders(model, fuse=options.fuse)
        times = harness.take_turns(own, batches, WARM_UP, harness.clock())
        pairs = ("by_hand", "unmarked"), ("loop", "unmarked"), ("loop", "traced")
        gains = [harness.ratio(times, *pair) for pair in pairs]
        medians = [f"{1e3 * statistics.median(times[way]):.1f}" for way in ("loop", "by_hand")]
        peaks = [harness.peak_memory(own[x], batches[-1]).total for x in ("unmarked", "by_hand")]
        rows.append([name, *medians, *[f"{x:.2f}x" for x in gains], f"{peaks[0] / peaks[1]:.2f}"])
        found[name] = gains
    for title, summary, chosen in [
        ("geometric mean, with branches", statistics.geometric_mean, BRANCHING),
        ("geometric mean", statistics.geometric_mean, names),
        ("worst", min, names),
    ]:
        if columns := list(zip(*[found[x] for x in names if x in chosen], strict=True)):
            rows.append([title, "", "", *[f"{summary(column):.2f}x" for column in columns], ""])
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
    rows = [["/ loop", "traced time", "unmarked time", "traced memory", "unmarked memory"]]
    for name in names:
        model, batch = with_one_long(name, options.batch_size)
        own = contenders(model, ["loop", "traced", "unmarked"], options.fuse)
        times = harness.take_turns(own, [batch] * (WARM_UP + 3), WARM_UP, time.thread_time)
        peaks = {way: harness.peak_memory(x, batch).total for way, x in own.items()}
        ratios = [harness.ratio(times, way, "loop") for way in ("traced", "unmarked")]
        ratios += [peaks[way] / peaks["loop"] for way in ("traced", "unmarked")]
        rows.append([name, *[f"{x:.2f}" for x in ratios]])
    return harness.table(rows)


def first_step(name: str, way: str, size: int) -> float:
    torch.set_num_threads(1)
    model, batch = ZOO[name](size, 0)
    contender, start = contenders(model)[way], time.perf_counter()
    contender.step(batch)
    return time.perf_counter() - start


def first_steps(names: Sequence[str], options: argparse.Namespace) -> str:
    rows = [["seconds", "loop", "unmarked"]]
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
    add(
        "--fuse", action=argparse.BooleanOptionalAction, help="at once, or never (default: in time)"
    )
    harness.add_machine_options(parser)
    add("--long", action="store_true", help="one example is 100 times as long as the others")
    add("--first", action="store_true", help="the first step of a new process")
    options = parser.parse_args(argv)
    if unknown := set(options.names) - set(ZOO):
        parser.error(f"no such model: {', '.join(unknown)}")
    harness.set_up_machine(options)
    measure = long_example if options.long else first_steps if options.first else speeds
    print(measure(options.names or list(ZOO), options))


if __name__ == "__main__":
    main()
