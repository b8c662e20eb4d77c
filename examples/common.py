"""What the small examples share: a command line, and an ordinary training loop."""

import argparse
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


def start(
    description: str | None, argv: Sequence[str] | None, **counts: tuple[int, str]
) -> argparse.Namespace:
    """Parse `--seed` and the `counts`, each given as its default and its meaning. Seed torch."""
    parser = argparse.ArgumentParser(description=description)
    flags = {name: f"--{name.replace('_', '-')}" for name in counts}
    for name, (default, meaning) in counts.items():
        parser.add_argument(flags[name], type=int, default=default, help=f"{meaning} ({default})")
    parser.add_argument("--seed", type=int, default=0, help="for the data and the weights (0)")
    args = parser.parse_args(argv)
    for name, flag in flags.items():
        if getattr(args, name) < 1:
            parser.error(f"{flag} must be at least 1")
    torch.set_num_threads(1)  # the steps are too small to gain from more
    torch.manual_seed(args.seed)
    return args


def in_batches(items: list[T], size: int) -> list[list[T]]:
    return [items[i : i + size] for i in range(0, len(items), size)]


def fit(
    model: nn.Module,
    loss: Callable[[T], Tensor],
    batches: Iterable[T],
    steps: int,
    rate: float,
    report_every: int,
) -> Iterator[int]:
    """Train with Adam at a falling rate. Yield the step when a report is due, and at the end."""
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step, batch in zip(range(1, steps + 1), batches, strict=False):
        optimizer.zero_grad()
        loss(batch).backward()
        optimizer.step()
        decay.step()
        if step % report_every == 0 or step == steps:
            yield step
