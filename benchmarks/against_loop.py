"""Run a program for one example in a loop and under `td.autobatch`, in turns, with nothing marked.

The same turns give the times and the outcomes, so a caller can compare either.
"""

import enum
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import harness
import torch
from harness import Batch, Contender, Times
from torch import Tensor, nn

import treefold as td

Outcome = tuple[list[Tensor], list[Tensor | None]]  # one batch's results, and its gradients


class Mode(enum.Enum):
    """What a step does about gradients."""

    TRAINS = "runs forward and backward"
    INFERS = "runs under no_grad"
    DIFFERENTIATES = "takes gradients itself"


def sum_of_squares(results: Sequence[Tensor]) -> Tensor:
    return sum(result.square().sum() for result in results)


@dataclass(frozen=True, slots=True)
class Program:
    """A function for one example, and what it takes to run it on batches.

    Attributes:
        run: Maps one example's arguments to a tensor.
        draw: Draws a batch of the given size, as one list for each argument of `run`.
        weights: Holds the parameters that `run` reads.
        mode: Says whether a step has a backward pass.
        loss: Reduces a batch's results to the number that a training step differentiates.
    """

    run: Callable[..., Tensor]
    draw: Callable[[int], Sequence[Sequence[Any]]]
    weights: nn.Module
    mode: Mode
    loss: Callable[[Sequence[Tensor]], Tensor] = sum_of_squares


def take_turns(program: Program, size: int, turns: int) -> tuple[Times, dict[str, list[Outcome]]]:
    """Give the thread's time and the outcome of "loop" and "treefold" on each of some batches."""
    ways = {
        "loop": lambda *columns: list(map(program.run, *columns)),
        "treefold": td.autobatch(program.run, stack=False),
    }
    outcomes: dict[str, list[Outcome]] = {way: [] for way in ways}
    latest: dict[str, list[Tensor]] = {}
    trained = list(program.weights.parameters()) if program.mode is Mode.TRAINS else []

    def step(way: str, batch: Batch) -> float:
        with torch.set_grad_enabled(program.mode is not Mode.INFERS):
            latest[way] = ways[way](*map(list, zip(*batch, strict=True)))
            if program.mode is Mode.TRAINS:
                program.loss(latest[way]).backward()
        return 0.0

    def collect() -> None:
        """Keep the last step's outcome. This runs between steps, so it is not timed."""
        while latest:
            way, results = latest.popitem()
            outcomes[way].append(([x.detach().clone() for x in results], [p.grad for p in trained]))
        program.weights.zero_grad()

    def copy(example: Sequence[Any]) -> list[Any]:
        return [x.clone() if torch.is_tensor(x) else x for x in example]

    contenders = {way: Contender(partial(step, way), reset=collect, prepare=copy) for way in ways}
    batches = [list(zip(*program.draw(size), strict=True)) for _ in range(turns)]
    times = harness.take_turns(contenders, batches, 0, time.thread_time)
    collect()
    return times, outcomes


@dataclass(frozen=True, slots=True)
class Speed:
    """How treefold's time compares with the loop's.

    Attributes:
        loop_seconds: The loop's median time for a batch, once warm.
        gain: The median over the warm turns of the loop's time over treefold's.
        first_extra: How many seconds longer than the loop treefold took on the first batch.
    """

    loop_seconds: float
    gain: float
    first_extra: float

    @classmethod
    def of(cls, times: Times, warm_up: int) -> "Speed":
        warm = {way: seconds[warm_up:] for way, seconds in times.items()}
        return cls(
            statistics.median(warm["loop"]),
            harness.ratio(warm, "loop", "treefold"),
            times["treefold"][0] - times["loop"][0],
        )

    def __str__(self) -> str:
        return (
            f"{self.gain:5.2f}x the loop of {1e3 * self.loop_seconds:6.0f} ms;"
            f" first batch {self.first_extra:+.2f} s"
        )
