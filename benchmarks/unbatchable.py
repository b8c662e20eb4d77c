"""Time programs that give batching little or nothing to work with, and long lists of values.

Nothing in them is marked. A step is forward and backward, but for the search, which only infers,
for 32 sentences and an eighth of the steps.
The mean is over 64 steps, the first too, since a model that gains nothing mostly runs as a loop.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import harness
import torch
from torch import Tensor, nn

import treefold as td

WIDTH, BEAM = 64, 4


class Programs(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def chain(self, x: Tensor) -> Tensor:
        for _ in range(300):
            x = self.layers[0](x).tanh()
        return x

    def branches(self, x: Tensor) -> Tensor:
        for _ in range(100):
            x = self.layers[int(x[0] > 0)](x).tanh()
        return x

    def spectrum(self, x: Tensor) -> Tensor:
        """No rule takes a Fourier transform across lengths."""
        x = self.layers[0](x)
        for _ in range(4):
            x = torch.fft.irfft(torch.fft.rfft(x, dim=0), len(x), dim=0)
        return x.sum(0)


class Search(nn.Module):
    """A beam search in which hypotheses end, and leave the beam."""

    def __init__(self, width: int, words: int) -> None:
        super().__init__()
        self.embed, self.score = nn.Embedding(words, width), nn.Linear(width, words)
        self.cell, self.words = nn.GRUCell(width, width), words

    def forward(self, x: Tensor) -> Tensor:
        states, scores, best = x[None], torch.zeros(1), []
        for _ in range(12):
            totals = scores[:, None] + self.score(states).log_softmax(-1)
            scores, chosen = totals.flatten().topk(BEAM)
            words = chosen % self.words
            states = self.cell(self.embed(words), states[chosen // self.words])
            best.append(scores[0])
            alive = words >= self.words // 10
            scores, states = scores[alive], states[alive]
            if not len(scores):
                break
        return sum(best, torch.zeros(()))


def against_the_loop(function: Callable[[Any], Tensor], draw: Callable[[], Any], steps: int) -> str:
    def looped(batch: Sequence[Any]) -> Tensor:
        return torch.stack(list(map(function, batch)))

    model, totals = td.autobatch(function), [0.0, 0.0]
    torch.testing.assert_close(
        td.autobatch(function)(batch := draw()), looped(batch), atol=1e-3, rtol=1e-3
    )
    for _ in range(steps):
        batch = draw()
        for place, run in enumerate([looped, model]):
            start, result = time.thread_time(), run(batch)
            if result.requires_grad:
                result.sum().backward()
            totals[place] += time.thread_time() - start
    return f"{totals[1] / totals[0]:.2f}"


def growth(join: Callable[[Tensor], Any]) -> str:
    weight = nn.Parameter(torch.ones(()))
    model, times = td.autobatch(lambda n: join(torch.ones(n, 4) * weight)), []
    for size in (10, 1000, 10_000):
        runs = []
        for _ in range(5):
            start = time.thread_time()
            model([size]).sum().backward()
            runs.append(time.thread_time() - start)
        times.append(min(runs))
    return f"{times[2] / times[1]:.1f}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=64, help="(default: 64)")
    steps = parser.parse_args(argv).steps
    torch.set_num_threads(1)
    torch.manual_seed(0)
    programs, rows = Programs(), [["", "time / loop"]]
    cases: dict[str, tuple[Any, Any]] = {
        "one chain": (programs.chain, lambda: torch.randn(1, WIDTH)),
        "a branch at every step": (programs.branches, lambda: torch.randn(1, WIDTH)),
        "all shapes different": (
            programs.spectrum,
            lambda: [torch.randn(n, WIDTH) for n in range(5, 37)],
        ),
    }
    rows += [[name, against_the_loop(*case, steps)] for name, case in cases.items()]
    for width, words in [(64, 50), (256, 2000), (512, 10_000)]:
        with torch.no_grad():
            draw = partial(torch.randn, 32, width)
            ratio = against_the_loop(Search(width, words), draw, max(steps // 8, 1))
        rows.append([f"masked beam search, width {width}, {words:,} words", ratio])
    rows.append(["", "10,000 / 1,000"])
    rows += [
        ["unbind", growth(lambda x: x.unbind()[-1])],
        ["unbind, stack", growth(lambda x: torch.stack(x.unbind()[::-1]))],
        ["unbind, cat", growth(lambda x: torch.cat(x.unbind()[::-1]))],
    ]
    print(harness.table(rows))


if __name__ == "__main__":
    main()
