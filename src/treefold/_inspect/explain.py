"""`explain`: list the batched steps that a batch takes."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from treefold._inspect import picture
from treefold._ir import jagged
from treefold._ir.arrays import Ints
from treefold._ir.signature import Batch, Signature, first_positions
from treefold._ir.tape import EXAMPLE, Calls
from treefold._lift import trace
from treefold._model.collation import Schedule
from treefold._model.examples import batch_of
from treefold._model.model import Autobatch
from treefold._plan.plan import Plan
from treefold._record.recorder import apart
from treefold._torch.dry_run import dry_run

_MAX_LINES = 60
_MAX_EXAMPLES, _MAX_CALLS = 3, 150  # in a picture, and of each


@dataclass(frozen=True)
class Step:
    """One batched call."""

    op: str
    rows: int
    arguments: str
    batched: bool = True
    """False for a torch call that has no batched form, and so ran one row at a time."""
    how: str = "stacked"
    """Or, where sizes differ, "packed" or "padded" and how much; or "singly" and why."""


@dataclass(frozen=True, repr=False)
class Report:
    """The steps of one batch, in order. It prints as a table, and shows as a picture."""

    examples: int
    steps: list[Step]
    _calls: list[picture.Call]
    not_traced: dict[str, str] = field(default_factory=dict)
    """For each function whose torch calls were recorded though it is `traced`, where and why."""

    def save(self, path: str | os.PathLike[str], *, animate: bool = False) -> None:
        """Write the picture as an SVG file. With `animate`, its steps light up in turn."""
        Path(path).write_text(self._repr_svg_(animate), "utf-8")

    def _repr_svg_(self, animate: bool = False) -> str:
        steps = [(step.op, step.rows) for step in self.steps]
        return picture.draw(self.examples, steps, self._calls, animate)

    def __repr__(self) -> str:
        counts = Counter(step.op for step in self.steps)
        calls: Counter[str] = Counter()
        for step in self.steps:
            calls[step.op] += step.rows
        totals = [
            (op, f"{calls[op]:,}", f"{n:,}", f"{calls[op] / n:,.1f}") for op, n in counts.items()
        ]
        lines = [
            (f"{i}", s.op, f"{s.rows:,}", s.arguments, s.how) for i, s in enumerate(self.steps)
        ]
        if (hidden := len(lines) - _MAX_LINES) > 1:
            lines[_MAX_LINES // 2 : -_MAX_LINES // 2] = [("", f"({hidden:,} more)", "", "", "")]
        width = 4 + any(step.how != Step.how for step in self.steps)
        header = ("step", "operation", "rows", "arguments", "how")[:width]
        head = f"examples: {self.examples:,}, calls: {calls.total():,}, steps: {len(self.steps):,}"
        singly = Counter(step.op for step in self.steps if not step.batched)
        warning = f"\nnot batched, so run one call at a time: {', '.join(singly)}" if singly else ""
        warning += "".join(
            f"\n{name} is not traced: it {why}" for name, why in self.not_traced.items()
        )
        return "\n\n".join(
            [
                head + warning,
                _table("<>>>", ("operation", "calls", "steps", "rows per step"), totals),
                _table("><><<"[:width], header, [line[:width] for line in lines]),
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
    notes, namespace = _Notes(), model._namespace()
    examples, kwargs = batch_of(args, kwargs)
    with apart(), dry_run(model._setting(namespace).device, namespace.modules()):
        try:
            model._run(examples, kwargs, notes)
        finally:
            notes.end_step()
    size = len(args[0]) if args and isinstance(args[0], Schedule) else len(examples)
    return Report(size, notes.steps, notes.calls, notes.reasons)


class _Notes:
    """Watches a batch run: all its steps, and the first calls of its first examples."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.calls: list[picture.Call] = []
        self.reasons: dict[str, str] = {}
        self._makers: dict[int, int] = {}
        self._drawn: Counter[int] = Counter()

    def step(self, signature: Signature, batch: Batch, examples: Ints) -> None:
        self.end_step()
        how = (
            "packed"
            if any(x.type.varies for x in signature.arguments + signature.results)
            else Step.how
        )
        if signature.obstacle:
            how = f"{'singly' if signature.singly else 'by size'}: it {signature.obstacle}"
        arguments = ", ".join(map(str, signature.arguments))
        self.steps.append(Step(signature.name, batch.rows, arguments, not signature.singly, how))
        jagged.watch.counts, trace.watch.singly = [], []

    def end_step(self) -> None:
        padded, singly = jagged.watch.counts, trace.watch.singly
        jagged.watch.counts = trace.watch.singly = None
        if singly:
            self.steps[-1] = replace(self.steps[-1], batched=False, how=f"singly: {singly[0]}")
        elif padded:
            self.steps[-1] = replace(self.steps[-1], how=f"padded, {_padding(padded):.0%} padding")

    def not_traced(self, name: str, reason: str) -> None:
        self.reasons.setdefault(name, reason)

    def planned(self, calls: Calls, plan: Plan, signatures: Sequence[Signature]) -> None:
        for number, step in enumerate(plan.steps, len(self.steps)):
            signature = plan.kinds[step.kind]
            table = calls.table[plan.order[step.calls]]
            shown = table[table[:, EXAMPLE] < _MAX_EXAMPLES].tolist()
            for _, example, first, operand, count, length in shown:
                operands = calls.operands[operand : operand + count].tolist()
                lengths = calls.lengths[length : length + signature.lists].tolist()
                made = range(first, first + first_positions(signature.results, lengths)[-1])
                self._draw(example, number, operands, made)

    def _draw(self, example: int, step: int, operands: list[int], made: range) -> None:
        if self._drawn[example] < _MAX_CALLS:
            self._drawn[example] += 1
            makers = dict.fromkeys(self._makers[x] for x in operands if x in self._makers)
            sources = [x for x in makers if self.calls[x].example == example]
            self._makers.update(dict.fromkeys(made, len(self.calls)))
            self.calls.append(picture.Call(example, step, sources))


def _padding(counts: Sequence[tuple[int, int]]) -> float:
    """The share of some padded tensors that belongs to no call."""
    real, total = map(sum, zip(*counts, strict=True))
    return 1 - real / total if total else 0.0


def require_autobatch(model: object) -> None:
    if not isinstance(model, Autobatch):
        raise TypeError(f"expected a model from td.autobatch, not a {type(model).__name__}")
