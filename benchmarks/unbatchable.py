"""Time programs that give batching little or nothing to work with, and long lists of values.

Nothing in them is marked. A step is forward and backward, but for the search, which only infers.
Most programs take 64 steps, and the slow ones an eighth of that.
"""

import argparse
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import harness
import torch
import torch.nn.functional as F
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


class Awkward(nn.Module):
    """Programs whose tensors are large already, or that do what no batch can."""

    def __init__(self) -> None:
        super().__init__()
        self.layer, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.filters = nn.ModuleList(
            nn.Conv1d(WIDTH, WIDTH, 3, padding=2**n, dilation=2**n) for n in range(6)
        )

    def ranking_loss(self, x: Tensor) -> Tensor:
        scores = x @ self.layer.bias
        return F.softplus(scores[:, None] - scores).mul(x[:, :1] > x[:, 0]).mean()

    def convolutions(self, x: Tensor) -> Tensor:
        x = x.T[None]
        for layer in self.filters:
            x = x + layer(x).relu()
        return x.mean()

    def pairs_of_pairs(self, x: Tensor) -> Tensor:
        """Score each candidate of each of `n` mentions against all others, as `[n, m, n, m]`."""
        scores = torch.einsum("iaw,jbw->iajb", self.layer(x), x) / WIDTH
        beliefs = x[..., 0]
        for _ in range(3):
            beliefs = (scores + beliefs).amax(3).sum(2).log_softmax(1)
        return beliefs.exp().square().mean()

    def batch_norm(self, x: Tensor) -> Tensor:
        return self.norm(self.layer(x)).relu().mean()

    def sparse(self, x: Tensor) -> Tensor:
        edges = (x @ x.T > 8).float().to_sparse()
        return torch.sparse.mm(edges, self.layer(x)).relu().mean()

    def number_by_number(self, x: Tensor) -> Tensor:
        scores = self.layer(x)[:, 0]
        return sum([y for y in scores if y > 0], scores[0])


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


def against_the_loop(
    function: Callable[[Any], Tensor], draw: Callable[[], Any], steps: int
) -> list[str]:
    """Return the time over the loop's for the first two steps, for all, and for the later half."""

    def looped(batch: Sequence[Any]) -> Tensor:
        return torch.stack(list(map(function, batch)))

    model, times = td.autobatch(function), torch.zeros(steps, 2)
    torch.testing.assert_close(
        td.autobatch(function)(batch := draw()), looped(batch), atol=1e-3, rtol=1e-3
    )
    for step in range(steps):
        batch = draw()
        for place, run in enumerate([looped, model]):
            start, result = time.thread_time(), run(batch)
            if result.requires_grad:
                result.sum().backward()
            times[step, place] = time.thread_time() - start
    totals = [x.sum(0) for x in (times[:2], times, times[steps // 2 :])]
    return [f"{wrapped / loop:.2f}" for loop, wrapped in totals]


def sequences(count: int, shortest: int, longest: int) -> list[Tensor]:
    return [torch.randn(random.randint(shortest, longest), WIDTH) for _ in range(count)]


def mentions() -> list[Tensor]:
    """Most documents have few mentions, and a mention has up to 12 candidates."""
    counts = [2 + min(int(random.expovariate(1 / 15)), 60) for _ in range(32)]
    return [torch.randn(n, random.randint(2, 12), WIDTH) for n in counts]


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
    random.seed(0)
    programs, awkward, few = Programs(), Awkward(), max(steps // 8, 2)
    one, short = partial(torch.randn, 1, WIDTH), partial(sequences, 32, 5, 36)
    cases: dict[str, tuple[Any, Any, int]] = {
        "one example, a chain": (programs.chain, one, steps),
        "one example, with branches": (programs.branches, one, steps),
        "all shapes different": (
            programs.spectrum,
            lambda: [torch.randn(n, WIDTH) for n in range(5, 37)],
            steps,
        ),
        "BatchNorm": (awkward.batch_norm, short, steps),
        "sparse tensors": (awkward.sparse, short, steps),
        "number by number": (awkward.number_by_number, short, steps),
        "a loss on large tensors": (awkward.ranking_loss, partial(sequences, 16, 200, 800), few),
        "long convolutions": (awkward.convolutions, partial(sequences, 8, 500, 3000), few),
        "four sizes that vary": (awkward.pairs_of_pairs, mentions, few),
    }
    rows = [["Time over the loop's", "First two steps", "All", "Later half"]]
    rows += [[name, *against_the_loop(*case)] for name, case in cases.items()]
    for width, words in [(64, 50), (256, 2000), (512, 10_000)]:
        with torch.no_grad():
            ratios = against_the_loop(Search(width, words), partial(torch.randn, 32, width), few)
        rows.append([f"beam search, width {width}, {words:,} words", *ratios])
    print(harness.table(rows), end="\n\n")
    rows = [
        ["Time for a list of", "10,000 / 1,000"],
        ["unbind", growth(lambda x: x.unbind()[-1])],
        ["unbind, stack", growth(lambda x: torch.stack(x.unbind()[::-1]))],
        ["unbind, cat", growth(lambda x: torch.cat(x.unbind()[::-1]))],
    ]
    print(harness.table(rows))


if __name__ == "__main__":
    main()
