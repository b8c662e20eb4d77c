"""Learn to evaluate nested list operations, such as [MAX 2 [MIN 7 4 9] [SUM 8 5]], which is 4.

The task is after ListOps (Nangia and Bowman, 2018). The expressions are generated here, and each
has a shape of its own. The model is plain recursion over one of them; treefold batches it.
The same model is first timed as a loop over the expressions, and batched.
It is trained on the value of every list, and tested on that of whole expressions it never saw.
"""

import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from common import fit, in_batches, start
from torch import Tensor, nn
from tqdm import tqdm

import treefold as td

BATCH_SIZE = 64
OPERATORS: dict[str, Callable[[list[int]], int]] = {
    "MAX": max,
    "MIN": min,
    "MED": statistics.median_low,
    "SUM": lambda values: sum(values) % 10,
}


class Expression(NamedTuple):
    operator: str
    arguments: tuple["Expression | int", ...]
    value: int

    def __str__(self) -> str:
        return f"[{self.operator} {' '.join(map(str, self.arguments))}]"


def generate(rng: random.Random, depth: int = 3) -> Expression:
    """A random expression with lists of two to five arguments, nested at most `depth` deep."""
    operator = rng.choice(list(OPERATORS))
    arguments = tuple(
        generate(rng, depth - 1) if depth > 1 and rng.random() < 0.3 else rng.randrange(10)
        for _ in range(rng.randint(2, 5))
    )
    values = [x if isinstance(x, int) else x.value for x in arguments]
    return Expression(operator, arguments, OPERATORS[operator](values))


def dataset(rng: random.Random, train: int, held_out: int) -> tuple[list[Expression], ...]:
    """Expressions to train on, and others that are not among them, even as a part."""
    seen: set[Expression] = set()

    def remember(expression: Expression) -> Expression:
        seen.add(expression)
        for argument in expression.arguments:
            if isinstance(argument, Expression):
                remember(argument)
        return expression

    training = [remember(generate(rng)) for _ in range(train)]
    unseen: list[Expression] = []
    while len(unseen) < held_out:
        if (expression := generate(rng)) not in seen:
            unseen.append(remember(expression))
    return training, unseen


class Evaluator(nn.Module):
    """Reads a list from left to right, starting from a state that stands for its operator."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.start = td.batched(nn.Embedding(len(OPERATORS), width))
        self.digit = td.batched(nn.Embedding(10, width))
        self.step = td.batched(nn.GRUCell(width, width))
        self.answer = td.batched(nn.Linear(width, 10))

    @td.batched
    def blend(self, logits: Tensor) -> Tensor:
        """An inner list is read as the digits that it may equal, weighted by their probability."""
        return logits.softmax(dim=1) @ self.digit.weight

    def forward(self, expression: Expression) -> list[tuple[Tensor, int]]:
        """The logits and the true value of every list in one expression, the outermost last."""
        answers = []
        state = self.start(list(OPERATORS).index(expression.operator))
        for argument in expression.arguments:
            if isinstance(argument, int):
                x = self.digit(argument)
            else:
                answers += self(argument)
                x = self.blend(answers[-1][0])
            state = self.step(x, state)
        return [*answers, (self.answer(state), expression.value)]


@torch.no_grad()
def predict(model: nn.Module, expressions: list[Expression]) -> list[int]:
    logits, _ = model(expressions)
    return logits.values[logits.offsets[1:] - 1].argmax(dim=1).tolist()


def as_loop(evaluator: Evaluator, batch: list[Expression]) -> Tensor:
    """The same loss in plain PyTorch: the same layers, on one row at a time."""
    start, digit, step, answer = (x.module for x in evaluator.children())
    logits, values = [], []

    def evaluate(expression: Expression) -> Tensor:
        state = start(torch.tensor([list(OPERATORS).index(expression.operator)]))
        for x in expression.arguments:
            is_digit = isinstance(x, int)
            state = step(
                digit(torch.tensor([x])) if is_digit else evaluate(x).softmax(1) @ digit.weight,
                state,
            )
        logits.append(answer(state))
        values.append(expression.value)
        return logits[-1]

    for expression in batch:
        evaluate(expression)
    return F.cross_entropy(torch.cat(logits), torch.tensor(values))


def race(
    losses: dict[str, Callable[[list[Expression]], Tensor]], batches: list[list[Expression]]
) -> None:
    """Time forward and backward in two ways, which take turns and must agree."""
    seconds: dict[str, list[float]] = {name: [] for name in losses}
    for batch in tqdm(batches, "timing", leave=False, disable=None):
        found = []
        for name, loss in losses.items():
            began = time.perf_counter()
            found.append(loss(batch))
            found[-1].backward()
            seconds[name].append(time.perf_counter() - began)
        torch.testing.assert_close(*found)
    slowest, _ = medians = [statistics.median(x) for x in seconds.values()]
    for name, median in zip(losses, medians, strict=True):
        bar = "#" * round(40 * median / max(medians))
        print(f"{name:>9}: {1e3 * median:4.0f} ms a batch, {slowest / median:4.1f}x  {bar}")


def main(argv: Sequence[str] | None = None) -> None:
    args = start(
        __doc__,
        argv,
        train=(16_000, "expressions to train on"),
        held_out=(1000, "expressions to test on"),
    )
    began = time.perf_counter()
    training, held_out = dataset(random.Random(args.seed), args.train, args.held_out)
    guess, hits = Counter(expression.value for expression in held_out).most_common(1)[0]
    print(f"{len(training):,} expressions to train on, {len(held_out):,} others held out")
    print(f"best constant guess ({guess}): {hits / len(held_out):.1%}", flush=True)

    model = td.autobatch(Evaluator())  # takes a list of expressions

    def loss(batch: list[Expression]) -> Tensor:
        logits, values = model(batch)  # each a td.Ragged, with one group per expression
        return F.cross_entropy(logits.values, values.values)

    batches = in_batches(training, BATCH_SIZE)
    race({"as a loop": partial(as_loop, model.module), "batched": loss}, batches[:7])
    progress = tqdm(batches, "training", leave=False, disable=None)
    for step in fit(model, loss, progress, len(batches), rate=0.01, report_every=50):
        results = list(zip(held_out, predict(model, held_out), strict=True))
        accuracy = statistics.mean(expression.value == answer for expression, answer in results)
        seconds = time.perf_counter() - began
        progress.write(f"step {step}: held-out accuracy {accuracy:.1%} at {seconds:.0f} s")
    progress.close()

    for expression, answer in results[:3]:
        print(f"{expression} = {expression.value}; the model says {answer}")


if __name__ == "__main__":
    main()
