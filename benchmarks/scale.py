"""Check that time and memory grow linearly, and that long training keeps its memory flat.

Each measurement runs in a process of its own, without the cycle collector, so that its peak is its
own and nothing hides a leak.
"""

import argparse
import gc
import multiprocessing
import random
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import nn

import treefold as td

WIDTH = 8


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def chain(size: int) -> tuple[nn.Module, list[Any]]:
    cell = td.batched(nn.Linear(WIDTH, WIDTH))

    def run(length: int) -> torch.Tensor:
        h = torch.ones(WIDTH)
        for _ in range(length):
            h = cell(h)
        return h

    return td.autobatch(run), [size]


def recursive_block(size: int) -> tuple[nn.Module, list[Any]]:
    rest, example = td.ForwardDeclaration(td.PyObjectType(), WIDTH), None
    rest.resolve_to(link := td.Optional(td.GetItem(0) >> rest() >> nn.Linear(WIDTH, WIDTH)))
    for _ in range(size):
        example = [example]
    return td.Compiler.create(link), [example]


def fold_block(size: int) -> tuple[nn.Module, list[Any]]:
    combine = td.Concat() >> nn.Linear(WIDTH + 1, WIDTH)
    return td.Compiler.create(td.Map(td.Scalar()) >> td.Fold(combine, td.Zeros(WIDTH))), [
        [1.0] * size
    ]


def wide_node(size: int) -> tuple[nn.Module, list[Any]]:
    embed, total = td.batched(nn.Embedding(10, WIDTH)), td.batched(td.Ragged.sum)
    return td.autobatch(lambda n: total([embed(i % 10) for i in range(n)])), [size]


def large_batch(size: int) -> tuple[nn.Module, list[Any]]:
    return chain(100)[0], [100] * (size // 100)


SHAPES = {
    chain: 10**5,
    recursive_block: 10**5,
    fold_block: 10**5,
    wide_node: 10**5,
    large_batch: 10**6,
}


def measure(shape: Callable[[int], Any], size: int) -> tuple[float, float, int]:
    """Seconds, MiB of peak growth, and how many objects only the collector could free."""
    torch.set_num_threads(1)
    model, batch = shape(size)
    model(shape(100)[1]).sum().backward()
    gc.collect()
    gc.disable()
    before, start = peak_mib(), time.thread_time()
    model(batch).sum().backward()
    return time.thread_time() - start, peak_mib() - before, gc.collect()


def soak(steps: int) -> None:
    torch.set_num_threads(1)
    rng = random.Random(0)
    embed, cell = (
        td.batched(nn.Embedding(10, WIDTH)),
        td.batched(td.nn.ChildSumTreeLSTM(WIDTH, WIDTH)),
    )

    def grow(room: int) -> Any:
        return rng.randrange(10), [grow(room - 1) for _ in range(rng.randrange(room + 1))]

    def encode(tree: Any) -> Any:
        return cell(embed(tree[0]), list(map(encode, tree[1])))

    model = td.autobatch(encode)
    optimiser = torch.optim.SGD([*embed.parameters(), *cell.parameters()], 0.01)
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        model([grow(2) for _ in range(rng.randint(1, 4))])[0].square().mean().backward()
        optimiser.step()
        if step % max(steps // 5, 1) == 0:
            print(f"step {step:>7,}: peak {peak_mib():.1f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--soak", type=int, metavar="STEPS", help="train for this long instead")
    if steps := parser.parse_args().soak:
        return soak(steps)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for shape, size in SHAPES.items():
            small, large = (pool.submit(measure, shape, n).result() for n in (size // 10, size))
            print(
                f"{shape.__name__:<16}{size:>10,}: {large[0]:5.1f} s, {large[1]:5.0f} MiB, "
                f"{large[2]} objects in cycles; {large[0] / small[0]:.1f}x the time and "
                f"{large[1] / max(small[1], 1):.1f}x the memory of a tenth the size",
                flush=True,
            )


if __name__ == "__main__":
    main()
