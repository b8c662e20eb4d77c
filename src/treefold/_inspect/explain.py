"""`explain`: list the batched steps that a batch takes."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from treefold._autobatch.directory import Directory
from treefold._autobatch.model import Autobatch, apart, examples_of
from treefold._engine.arrays import Ints
from treefold._engine.rehearsal import rehearse
from treefold._engine.signature import Batch, Signature

_MAX_LINES = 60


@dataclass(frozen=True)
class Step:
    """One batched call."""

    op: str
    rows: int
    arguments: str
    batched: bool = True
    """False for a torch call that has no batched form, and so ran one row at a time."""


@dataclass(frozen=True, repr=False)
class Report:
    """The steps of one batch, in the order they ran. It prints as a table."""

    examples: int
    steps: list[Step]

    def __repr__(self) -> str:
        counts = Counter(step.op for step in self.steps)
        calls: Counter[str] = Counter()
        for step in self.steps:
            calls[step.op] += step.rows
        totals = [
            (op, f"{calls[op]:,}", f"{n:,}", f"{calls[op] / n:,.1f}") for op, n in counts.items()
        ]
        lines = [(f"{i}", s.op, f"{s.rows:,}", s.arguments) for i, s in enumerate(self.steps)]
        if (hidden := len(lines) - _MAX_LINES) > 1:
            lines[_MAX_LINES // 2 : -_MAX_LINES // 2] = [("", f"({hidden:,} more)", "", "")]
        head = f"examples: {self.examples:,}, calls: {calls.total():,}, steps: {len(self.steps):,}"
        singly = Counter(step.op for step in self.steps if not step.batched)
        warning = f"\nnot batched, so run one call at a time: {', '.join(singly)}" if singly else ""
        return "\n\n".join(
            [
                head + warning,
                _table("<>>>", ("operation", "calls", "steps", "rows per step"), totals),
                _table("><><", ("step", "operation", "rows", "arguments"), lines),
            ]
        )


def _table(alignment: str, header: tuple[str, ...], rows: list[Any]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    formats = [f"{align}{width}" for align, width in zip(alignment, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in [header, *rows])


def explain(model: Autobatch, /, *args: Any, **kwargs: Any) -> Report:
    """Run `model(*args, **kwargs)` and report its steps. Buffers and random state stay as they are.

    >>> import torch, treefold as td
    >>> add = td.batched(torch.add)
    >>> def total(tree):
    ...     return add(total(tree[0]), total(tree[1])) if isinstance(tree, tuple) else tree
    >>> td.explain(td.autobatch(total), [(1, (2, 3)), (4, 5)])
    examples: 2, calls: 3, steps: 2
    <BLANKLINE>
    operation  calls  steps  rows per step
    add            3      2            1.5
    <BLANKLINE>
    step  operation  rows  arguments
       0  add           2  int64[], int64[]
       1  add           1  int64[], int64[]
    """
    require_autobatch(model)
    steps = []

    def observe(signature: Signature, batch: Batch, _: Ints) -> None:
        arguments = ", ".join(map(str, signature.arguments))
        steps.append(Step(signature.name, batch.rows, arguments, not signature.singly))

    examples, directory = examples_of(args), Directory(model._function)
    with apart(), rehearse(model._setting(directory).device, directory.modules()):
        model._run(examples, kwargs, observe)
    return Report(len(examples), steps)


def require_autobatch(model: object) -> None:
    if not isinstance(model, Autobatch):
        raise TypeError(f"expected a model from td.autobatch, not a {type(model).__name__}")
