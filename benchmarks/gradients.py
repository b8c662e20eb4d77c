"""Time programs that take gradients for each example, with only `td.autobatch` around them.

Each is timed against its loop, and MAML also against `torch.vmap` of the same task.
"""

import argparse
import math
import random
import time
import warnings
from collections.abc import Sequence

import against_loop
import harness
import torch
import torch.nn.functional as F
from against_loop import Mode, Program, Speed
from field_parts import draw_sizes, mlp
from harness import positive
from torch import Tensor

import treefold as td

WARM_UP = 4


def clipping() -> Program:
    """Find the norm of each data set's gradient by the weights of a small network."""
    net = mlp(16, 32, 32, 1)

    def run(rows, targets):
        slopes = torch.autograd.grad(F.mse_loss(net(rows), targets), list(net.parameters()))
        return torch.stack([slope.norm() for slope in slopes]).norm()

    def draw(count):
        sizes = draw_sizes(20, 40, count)
        return [[torch.randn(n, width) for n in sizes] for width in (16, 1)]

    return Program(run, draw, net, Mode.DIFFERENTIATES)


def dopri5() -> Program:
    """Train through the adaptive solver of torchdiffeq."""
    from torchdiffeq import odeint

    net = mlp(4, 32, 4)

    def run(start, times):
        return odeint(lambda _, y: net(y), start, times, rtol=1e-3, atol=1e-4, method="dopri5")

    def draw(count):
        times = [torch.rand(n).cumsum(0) for n in draw_sizes(2, 6, count)]
        return [list(torch.randn(count, 4)), times]

    return Program(run, draw, net, Mode.TRAINS)


def predict(weights: Sequence[Tensor], x: Tensor) -> Tensor:
    for weight, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = F.linear(x, weight, bias).relu()
    return F.linear(x, *weights[-2:])


def maml() -> Program:
    """Adapt a network to ten points of a sinusoid, and train on its error at ten others."""
    net = mlp(1, 40, 40, 1)

    def run(xs, ys):
        weights = list(net.parameters())
        loss = F.mse_loss(predict(weights, xs[:10]), ys[:10])
        slopes = torch.autograd.grad(loss, weights, create_graph=True)
        weights = [weight - 0.01 * slope for weight, slope in zip(weights, slopes, strict=True)]
        return F.mse_loss(predict(weights, xs[10:]), ys[10:])

    def draw(count):
        xs = 10 * torch.rand(count, 20, 1) - 5
        heights, phases = 5 * torch.rand(count, 1, 1), math.pi * torch.rand(count, 1, 1)
        return [list(xs), list(heights * (xs + phases).sin())]

    return Program(run, draw, net, Mode.TRAINS)


def maml_against_vmap(size: int, steps: int) -> float:
    program = maml()
    model = td.autobatch(program.run)

    def task(xs, ys):
        weights = list(program.weights.parameters())
        slopes = torch.func.grad(lambda own: F.mse_loss(predict(own, xs[:10]), ys[:10]))(weights)
        weights = [weight - 0.01 * slope for weight, slope in zip(weights, slopes, strict=True)]
        return F.mse_loss(predict(weights, xs[10:]), ys[10:])

    ways = {
        "vmap": lambda batch: torch.vmap(task)(*map(torch.stack, zip(*batch, strict=True))),
        "treefold": lambda batch: model(*zip(*batch, strict=True)),
    }
    batches = [list(zip(*program.draw(size), strict=True)) for _ in range(WARM_UP + steps)]
    torch.testing.assert_close(*[run(batches[0]) for run in ways.values()], rtol=1e-4, atol=1e-4)
    contenders = {
        name: harness.torch_contender(program.weights, lambda batch, run=run: run(batch).mean())
        for name, run in ways.items()
    }
    times = harness.take_turns(contenders, batches, WARM_UP, time.thread_time)
    return harness.ratio(times, "vmap", "treefold")


def speed(program: Program, size: int, steps: int) -> Speed:
    found = against_loop.speed(program, size, WARM_UP, steps)
    outcomes = against_loop.outcomes(program, program.batches(size, 2))
    torch.testing.assert_close(outcomes["treefold"], outcomes["loop"], rtol=1e-2, atol=1e-2)
    return found


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=positive, default=64, help="(default: 64)")
    parser.add_argument("--steps", type=positive, default=5, help="(default: 5)")
    options = parser.parse_args(argv)
    size, steps = options.batch_size, options.steps
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    warnings.simplefilter("ignore")
    rows = [against_loop.HEADER]
    for make, count in (clipping, size), (clipping, 8 * size), (maml, size), (dopri5, size):
        rows.append([f"{make.__name__}, batch {count}", *speed(make(), count, steps).cells()])
    rows.append(
        ["maml, over torch.vmap", "", "", f"{maml_against_vmap(size, 3 * steps):.2f}x", "", ""]
    )
    print(harness.table(rows))


if __name__ == "__main__":
    main()
