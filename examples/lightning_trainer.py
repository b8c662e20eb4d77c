"""Train under Lightning, with batches recorded and scheduled in a DataLoader's workers.

    pip install ".[lightning]"
    python examples/lightning_trainer.py

The model learns to evaluate generated expressions such as max(3, min(8, 5)).
"""

import argparse
import random
from collections.abc import Sequence
from typing import TypeAlias

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import treefold as td

Expression: TypeAlias = "int | tuple[int, Expression, Expression]"  # a digit, or (operator, a, b)
Example: TypeAlias = tuple[Expression, int]

DIGITS, OPERATORS, WIDTH = 10, (min, max), 32


def generate(rng: random.Random, depth: int = 3) -> Example:
    """An expression and its value."""
    if depth == 0 or rng.random() < 0.2:
        return (digit := rng.randrange(DIGITS)), digit
    (left, a), (right, b) = generate(rng, depth - 1), generate(rng, depth - 1)
    operator = rng.randrange(len(OPERATORS))
    return (operator, left, right), OPERATORS[operator](a, b)


class Evaluator(nn.Module):
    """The model, written for one example. It hands on the label, so a schedule holds that too."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = td.batched(nn.Embedding(DIGITS, WIDTH))
        cells = (td.nn.BinaryTreeLSTM(WIDTH, WIDTH) for _ in range(1 + len(OPERATORS)))
        self.leaf, *operators = map(td.batched, cells)
        self.operators = nn.ModuleList(operators)
        self.score = td.batched(nn.Linear(WIDTH, DIGITS))

    def forward(self, example: Example) -> tuple[Tensor, int]:
        expression, value = example
        return self.score(self.encode(expression)[0]), value

    def encode(self, expression: Expression) -> tuple[Tensor, Tensor]:
        if isinstance(expression, int):
            return self.leaf(self.embed(expression))
        operator, left, right = expression
        return self.operators[operator](self.encode(left), self.encode(right))


class Task(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = td.autobatch(Evaluator())

    def training_step(self, batch: td.Schedule) -> Tensor:
        return F.cross_entropy(*self.model(batch))

    def validation_step(self, batch: td.Schedule) -> None:
        logits, values = self.model(batch)
        accuracy = (logits.argmax(dim=1) == values).float().mean()
        # Lightning looks for a batch's size in its tensors, and a schedule shows none.
        self.log("accuracy", accuracy, batch_size=len(batch), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.02)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, default = parser.add_argument, "default: %(default)s"
    add("--epochs", type=int, default=4, help=default)
    add("--workers", type=int, default=1, help=f"of each loader; {default}")
    add("--threads", type=int, default=1, help=default)
    args = parser.parse_args(argv)
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    task, rng = Task(), random.Random(0)

    def loader(count: int, shuffle: bool) -> DataLoader:
        return DataLoader(
            [generate(rng) for _ in range(count)],
            batch_size=64,
            shuffle=shuffle,
            collate_fn=task.model.collate,
            num_workers=args.workers,
            persistent_workers=args.workers > 0,
        )

    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=args.epochs, logger=False, enable_checkpointing=False
    )
    trainer.fit(task, loader(2048, shuffle=True), loader(512, shuffle=False))
    if (accuracy := trainer.callback_metrics.get("accuracy")) is not None:
        print(f"validation accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
