"""Time one training step of a child-sum TreeLSTM and of a tree decoder.

A step is forward and backward, on one thread. Recording, merging and scheduling count in the
time. Nothing is timed until all contenders agree with the plain loop on the loss and on every
gradient.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import harness
import syntax_data
import torch
import workload_child_sum
import workload_decoder
from harness import Batch, Contender, positive

WARM_UP = 2


class Workload(NamedTuple):
    description: str
    contenders: dict[str, Contender]
    batches: list[Batch]


def child_sum(options: argparse.Namespace) -> Workload:
    trees, words = syntax_data.read_functions(syntax_data.library_files())
    return Workload(
        f"Child-sum TreeLSTM on the {len(trees)} functions of {syntax_data.SMALLEST} to "
        f"{syntax_data.LARGEST} nodes in the standard library's top-level modules\n"
        + describe_sizes(map(syntax_data.count_nodes, trees)),
        workload_child_sum.contenders(words, options.hidden),
        draw(trees, options),
    )


def decoder(options: argparse.Namespace) -> Workload:
    cells = workload_decoder.Cells(options.hidden)
    batches = draw(range(workload_decoder.CODES), options)
    sizes = (workload_decoder.count_nodes(cells, code) for batch in batches for code in batch)
    return Workload(
        f"Top-down decoder that splits where a score is positive\n{describe_sizes(sizes)}",
        workload_decoder.contenders(cells),
        batches,
    )


WORKLOADS: dict[str, Callable[[argparse.Namespace], Workload]] = {
    "child-sum": child_sum,
    "decoder": decoder,
}


def draw(examples: Sequence[Any], options: argparse.Namespace) -> list[Batch]:
    if options.batch_size > len(examples):
        raise SystemExit(f"there are only {len(examples)} examples; choose a smaller batch size")
    rng = random.Random(0)
    return [rng.sample(examples, options.batch_size) for _ in range(WARM_UP + options.steps)]


def describe_sizes(sizes: Iterable[int]) -> str:
    ordered = sorted(sizes)
    return (
        f"Nodes in an example: mean {statistics.mean(ordered):.1f}, {ordered[0]} to {ordered[-1]}"
    )


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, default = parser.add_argument, "(default: %(default)s)"
    add(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=list(WORKLOADS),
        metavar="NAME",
        help=f"any of {', '.join(WORKLOADS)} (default: all)",
    )
    add("--batch-size", type=positive, default=64, help=default)
    add("--hidden", type=positive, default=128, help=f"the width of inputs too {default}")
    add("--steps", type=positive, default=15, help=f"timed for each contender {default}")
    add("--check-only", action="store_true", help="check agreement and measure nothing")
    return parser.parse_args(argv)


def measure(contenders: dict[str, Contender], batches: list[Batch]) -> None:
    # One thread's own time leaves out whatever else the machine is running.
    times = harness.take_turns(contenders, batches, WARM_UP, time.thread_time)
    print(f"\n{harness.time_table(times, 'loop')}", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    torch.set_num_threads(1)
    print(
        f"Batch {options.batch_size}, hidden {options.hidden}, sparse embeddings, "
        f"torch {torch.__version__}, 1 thread, timed by time.thread_time"
    )
    for name in options.workloads:
        print(f"\n== {name} ==")
        torch.manual_seed(0)
        description, contenders, batches = WORKLOADS[name](options)
        print(description)
        errors = harness.check_agreement(contenders, "loop", batches[0])
        worst, names = max(errors.values()), ", ".join(errors)
        print(f"Loss and gradients match the loop's to {worst:.0e}: {names}", flush=True)
        if not options.check_only:
            measure(contenders, batches)
    if not options.check_only:
        print("\nRatios of times are medians over pairs of steps on the same batch.")


if __name__ == "__main__":
    main()
