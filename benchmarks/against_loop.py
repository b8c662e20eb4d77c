"""Compare a program for one example in a loop and under `td.autobatch`, with nothing marked."""

import enum
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import harness
import torch
from harness import Batch, Contender
from torch import Tensor, nn

import treefold as td
from treefold._device.transfers import HOST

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

    def on(self, device: torch.device) -> "Program":
        """Move the weights to a device, and return the program whose examples are there too."""

        def draw(count: int) -> Sequence[Sequence[Any]]:
            with HOST:
                return harness.moved([list(x) for x in self.draw(count)], device)

        return replace(self, draw=draw, weights=self.weights.to(device))

    def batches(self, size: int, count: int) -> list[Batch]:
        return [list(zip(*self.draw(size), strict=True)) for _ in range(count)]

    def ways(self) -> dict[str, Callable[..., list[Tensor]]]:
        return {
            "loop": lambda *columns: list(map(self.run, *columns)),
            "treefold": td.autobatch(self.run, stack=False),
        }

    def step(self, way: Callable[..., list[Tensor]], batch: Batch) -> list[Tensor]:
        with torch.set_grad_enabled(self.mode is not Mode.INFERS):
            results = way(*map(list, zip(*batch, strict=True)))
            if self.mode is Mode.TRAINS:
                self.loss(results).backward()
        return results


def _copy(example: Sequence[Any]) -> list[Any]:
    return [x.clone() if torch.is_tensor(x) else x for x in example]


def outcomes(program: Program, batches: Sequence[Batch]) -> dict[str, list[Outcome]]:
    """Return what "loop" and "treefold" give for each batch."""
    found: dict[str, list[Outcome]] = {}
    trained = list(program.weights.parameters()) if program.mode is Mode.TRAINS else []
    for name, way in program.ways().items():
        for batch in batches:
            program.weights.zero_grad()
            results = [x.detach().clone() for x in program.step(way, list(map(_copy, batch)))]
            found.setdefault(name, []).append((results, [x.grad for x in trained]))
    return found


class Speed(NamedTuple):
    """How treefold's time compares with the loop's."""

    seconds: float
    """Its median time for a batch, once warm."""
    floor: float
    gain: float
    """The median over the warm turns of the loop's time over treefold's."""
    without_onednn: float
    first_extra: float
    """How many seconds longer than the loop it took on the first batch."""

    def cells(self) -> list[str]:
        times = [harness.milliseconds([x]) for x in (self.seconds, self.floor)]
        gains = [f"{x:.2f}x" for x in (self.gain, self.without_onednn)]
        return [*times, *gains, f"{self.first_extra:.1f}"]


HEADER = ["", "ms", "Floor, ms", "Over the loop", "Without oneDNN", "First batch, extra s"]


def speed(
    program: Program, size: int, warm_up: int, steps: int, device: torch.device = HOST
) -> Speed:
    contenders = {
        name: Contender(partial(program.step, way), reset=program.weights.zero_grad, prepare=_copy)
        for name, way in program.ways().items()
    }
    clock, batches = harness.clock(device), program.batches(size, warm_up + steps)
    others = program.batches(size, steps)
    with harness.on_device(device):
        first = harness.take_turns(contenders, batches[:1], 0, clock)
        times = harness.take_turns(contenders, batches, warm_up, clock)
        without = harness.gains_without_onednn(contenders, "loop", others, clock)["treefold"]
        floor = harness.floor_seconds(partial(contenders["loop"].step, batches[-1]), device)
    gains = harness.ratio(times, "loop", "treefold"), without
    extra = first["treefold"][0] - first["loop"][0]
    return Speed(statistics.median(times["treefold"]), floor, *gains, extra)
