"""`explain`: list the batched steps that a batch takes, and time its phases."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from treefold._device.transfers import HOST
from treefold._eager.recorder import apart
from treefold._eager.traced_calls import NotTraced
from treefold._inspect import picture
from treefold._inspect.advice import Findings, advise
from treefold._ir.reason import Cause
from treefold._ir.rows import first_positions
from treefold._ir.signature import Signature
from treefold._ir.tape import EXAMPLE, Calls
from treefold._journal import PLANNING, PROBING, RECORDING, STEPS, Journal, journaling
from treefold._model.collation import Schedule
from treefold._model.driver import Looped
from treefold._model.examples import has_weaves
from treefold._model.lockstep import InLockstep
from treefold._model.model import Autobatch
from treefold._model.ways import batch_of, run_batch
from treefold._ops.kind import CallKind
from treefold._ops.target import identity
from treefold._ops.traced import TracedKind
from treefold._plan.plan import Plan
from treefold._ragged.jagged import Padded
from treefold._run.blame import StepRun
from treefold._run.executor import PlanMade
from treefold._state.dry_run import dry_run
from treefold._trace.nodes import RanSingly
from treefold._trace.trace import RanCompiled

_NO_OBSTACLES = Cause.MARKED, Cause.LITTLE_WORK
_MAX_LINES = 60
_MAX_EXAMPLES, _MAX_CALLS = 3, 150  # in a picture, and of each


@dataclass(frozen=True)
class ReportedStep:
    """One batched call: the name of its operation, how many calls it holds, and their types.

    Examples:
        >>> report = td.explain(td.autobatch(td.batched(torch.sin)), torch.ones(5))
        >>> report.steps[0]
        ReportedStep(op='sin', rows=5, arguments='float32[]', batched=True, how='stacked')
    """

    op: str
    rows: int
    arguments: str
    batched: bool = True
    """False for a torch call that has no batched form, and so ran one row at a time."""
    how: str = "stacked"
    """Or "compiled"; where sizes differ, "packed" or "padded" and how much; or "singly" and why."""


@dataclass(frozen=True, repr=False)
class Report:
    """The steps of one batch, in order. It prints as a table, and shows as a picture.

    Examples:
        >>> report = td.explain(td.autobatch(td.batched(torch.sin)), torch.ones(5))
        >>> report.examples, len(report.steps), sorted(report.seconds)
        (5, 1, ['planning', 'probing', 'recording', 'steps'])
    """

    examples: int
    steps: list[ReportedStep]
    _calls: list[picture.Dot]
    not_traced: dict[str, str] = field(default_factory=dict)
    """For each function that was tried and ran as Python instead, where and why."""
    seconds: dict[str, float] = field(default_factory=dict, compare=False)
    """The host's time for "recording", "planning" and "steps", and for "probing" new calls."""
    advice: str = field(default="", compare=False)
    """The one change that should gain most."""
    looped: str = ""
    """Why examples run as a plain loop, if any do."""
    traced: Sequence[str] = ()
    """The functions and modules that were traced, so that each call of one is a single call."""
    lockstep: str = ""
    """That the model runs in lockstep, or why it cannot, once that has been tried."""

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
        width = 4 + any(step.how != ReportedStep.how for step in self.steps)
        header = ("step", "operation", "rows", "arguments", "how")[:width]
        head = f"examples: {self.examples:,}, calls: {calls.total():,}, steps: {len(self.steps):,}"
        singly = Counter(step.op for step in self.steps if not step.batched)
        warning = f"\nnot batched, so run one call at a time: {', '.join(singly)}" if singly else ""
        warning += f"\nthe model {self.lockstep}" * bool(self.lockstep)
        warning += f"\ntraced: {', '.join(self.traced)}" * bool(self.traced)
        for name, why in self.not_traced.items():
            warning += f"\n{name} is not {'always ' * (name in self.traced)}traced: it {why}"
        warning += f"\nexamples run as a plain loop, since {self.looped}" * bool(self.looped)
        return "\n\n".join(
            [
                head + warning,
                _table("<>>>", ("operation", "calls", "steps", "rows per step"), totals),
                _table("><><<"[:width], header, [line[:width] for line in lines]),
                f"time: {_shares(self.seconds)}\nadvice: {self.advice}",
            ]
        )


def _shares(seconds: dict[str, float]) -> str:
    usual = {name: x for name, x in seconds.items() if name != PROBING}
    total, probing = sum(usual.values()) or 1, 1e3 * seconds.get(PROBING, 0)
    text = ", ".join(f"{name} {1e3 * x:.1f} ms ({x / total:.0%})" for name, x in usual.items())
    return text + f"; and {probing:.0f} ms to probe new calls, once" * (probing >= 0.5)


def _table(alignment: str, header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    formats = [f"{align}{width}" for align, width in zip(alignment, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in [header, *rows])


def explain(model: Autobatch, /, *args: object, **kwargs: object) -> Report:
    """Run `model(*args, **kwargs)`, and report its steps, where its time went, and what to change.

    Only the forward pass runs. Buffers and random state stay as they are.

    Args:
        model: What `autobatch` or `Compiler.create` gave.
        *args: The batch, as for the model.
        **kwargs: Likewise.

    Returns:
        A `Report`, to print.

    Raises:
        TypeError: If `model` is another kind of object.

    Examples:
        >>> add = td.batched(torch.add)
        >>> def total(tree):
        ...     return add(total(tree[0]), total(tree[1])) if isinstance(tree, tuple) else tree
        >>> td.explain(td.autobatch(total), [(1, (2, 3)), (4, 5)])  # doctest: +ELLIPSIS
        examples: 2, calls: 3, steps: 2
        total is not traced: it is given examples that differ in form
        <BLANKLINE>
        operation  calls  steps  rows per step
        add            3      2            1.5
        <BLANKLINE>
        step  operation  rows  arguments
           0  add           2  int64[], int64[]
           1  add           1  int64[], int64[]
        <BLANKLINE>
        time: recording ...
        advice: Give it more examples at once. Its steps have hardly any calls to share them.
    """
    require_autobatch(model)
    examples, kwargs = batch_of(args, kwargs)
    size = len(args[0]) if args and isinstance(args[0], Schedule) else len(examples)
    device = model._setting(namespace := model._namespace()).device
    is_ahead, journal = has_weaves(examples), Journal()
    with apart(), dry_run(device, namespace.modules(), swaps=True), journaling(journal):
        run_batch(model, examples, kwargs)
    reader = _JournalReader(
        seen := Findings(size, is_ahead, device == HOST and model._fuse is False)
    )
    for entry in journal.entries:
        reader.read(entry)
    for step in reader.steps:
        seen.singly[step.op] += step.rows * (not step.batched)
    seen.is_in_lockstep = reader.lockstep.startswith("runs")
    seconds = {x: journal.seconds[x] for x in (RECORDING, PLANNING, STEPS, PROBING)}
    not_traced = {name: str(reason) for name, reason in seen.not_traced.items()}
    advice = advise(seen, seconds)
    return Report(
        size,
        reader.steps,
        reader.dots,
        not_traced,
        seconds,
        advice,
        reader.looped,
        [*reader.traced],
        reader.lockstep,
    )


class _JournalReader:
    """Turns a journal into all the steps, and dots for the first calls of the first examples."""

    def __init__(self, findings: Findings) -> None:
        self._findings, self.looped, self.lockstep = findings, "", ""
        self.steps: list[ReportedStep] = []
        self.dots: list[picture.Dot] = []
        self.traced: dict[str, None] = {}
        self._padded: list[Padded] = []  # in the last step
        self._makers: dict[int, int] = {}
        self._drawn: Counter[int] = Counter()

    def read(self, entry: object) -> None:
        match entry:
            case PlanMade(calls, plan):
                self._findings.plans += 1
                self._draw_all(calls, plan)
            case StepRun(signature, batch, examples, is_compiled):
                if signature.is_across and not self._findings.plans:  # it ran without a tape
                    for example in examples[:_MAX_EXAMPLES].tolist():
                        self._draw(example, len(self.steps), [], range(0))
                self._add(signature, batch.rows, is_compiled)
            case Padded() if self.steps and self.steps[-1].batched:
                self._padded.append(entry)
                real, total = map(sum, zip(*self._padded, strict=True))
                how = f"padded, {1 - real / total if total else 0:.0%} padding"
                self.steps[-1] = replace(self.steps[-1], how=how)
            case RanCompiled() if self.steps and self.steps[-1].batched:
                self.steps[-1] = replace(self.steps[-1], how="compiled")
            case RanSingly(why) if self.steps and self.steps[-1].batched:
                self.steps[-1] = replace(self.steps[-1], batched=False, how=f"singly: {why}")
            case NotTraced(name, reason, is_marked) if reason.cause not in _NO_OBSTACLES:
                self._findings.not_traced.setdefault(name, reason)
                self._findings.marked.update([name] * is_marked)
            case InLockstep(obstacle):
                self.lockstep = (
                    f"cannot run in lockstep: it {obstacle}" if obstacle else "runs in lockstep"
                )
            case Looped(cause):
                self.looped = self.looped or cause

    def _add(self, signature: Signature, rows: int, is_compiled: bool) -> None:
        varies = any(x.type.varies for x in signature.arguments + signature.results)
        how = "compiled" if is_compiled else "packed" if varies else ReportedStep.how
        if signature.obstacle:
            how = f"{'singly' if signature.singly else 'by size'}: it {signature.obstacle}"
        seen, kind, name = self._findings, signature.kind, signature.name
        arguments, self._padded = ", ".join(map(str, signature.arguments)), []
        self.steps.append(ReportedStep(name, rows, arguments, not signature.singly, how))
        seen.calls[name] += rows
        seen.steps[name] += 1
        if kind.is_torch_call:
            seen.plain_calls += rows
        elif isinstance(kind, CallKind):
            seen.fusable_calls += rows * (not signature.is_across)
            seen.functions[name].add(identity(kind.target.function))
            if isinstance(kind, TracedKind):
                seen.strings[name].add(kind.strings)
                self.traced[name] = None
            else:
                seen.shapes[name].add(arguments)

    def _draw_all(self, calls: Calls, plan: Plan) -> None:
        for number, step in enumerate(plan.steps, len(self.steps)):
            step_type = plan.step_types[step.step_type]
            table = calls.table[plan.order[step.calls]]
            shown = table[table[:, EXAMPLE] < _MAX_EXAMPLES].tolist()
            for _, example, first, operand, count, length in shown:
                operands = calls.operands[operand : operand + count].tolist()
                lengths = calls.lengths[length : length + step_type.lists].tolist()
                made = range(first, first + first_positions(step_type.results, lengths)[-1])
                self._draw(example, number, operands, made)

    def _draw(self, example: int, step: int, operands: list[int], made: range) -> None:
        if self._drawn[example] < _MAX_CALLS:
            self._drawn[example] += 1
            makers = dict.fromkeys(self._makers[x] for x in operands if x in self._makers)
            sources = [x for x in makers if self.dots[x].example == example]
            self._makers.update(dict.fromkeys(made, len(self.dots)))
            self.dots.append(picture.Dot(example, step, sources))


def require_autobatch(model: object) -> None:
    if not isinstance(model, Autobatch):
        raise TypeError(f"expected a model from td.autobatch, not a {type(model).__name__}")
