"""Choose, from what `explain` has seen of a batch, the one change that should gain most."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from treefold._ir.reason import Reason
from treefold._journal import PLANNING, RECORDING, STEPS
from treefold._ops.traced import string_that_varies

_FEW_ROWS, _LARGE_BATCH = 4, 64
_MUCH = 1 / 3  # of the time
_SHORT_STEP = 1e-3  # seconds, below which much of a step is Python


@dataclass
class Findings:
    """What `explain` has counted in a batch. Counters and sets are by the operation's name."""

    examples: int
    is_recorded_ahead: bool
    may_fuse: bool
    """Whether the model is on the host, and has `fuse=False`."""
    is_in_lockstep: bool = False
    plans: int = 0
    """One more than the rounds of reads."""
    calls: Counter[str] = field(default_factory=Counter)
    steps: Counter[str] = field(default_factory=Counter)
    plain_calls: int = 0
    """The calls of torch's functions, outside any operation."""
    fusable_calls: int = 0
    singly: Counter[str] = field(default_factory=Counter)
    functions: dict[str, set[Hashable]] = field(default_factory=lambda: defaultdict(set))
    shapes: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    strings: dict[str, set[tuple[str, ...]]] = field(default_factory=lambda: defaultdict(set))
    not_traced: dict[str, Reason] = field(default_factory=dict)
    marked: set[str] = field(default_factory=set)
    """Those of `not_traced` that the user has marked with `td.traced`."""


def advise(seen: Findings, seconds: dict[str, float]) -> str:
    if not seen.calls:
        return (
            "Nothing was batched. Code without weights is batched only if it is traced or runs in "
            "lockstep, and no code is if the examples change state that they share."
        )
    return _of_obstacles(seen) or _of_time(seen, seconds)


def _of_obstacles(seen: Findings) -> str | None:
    """Advise on what keeps calls apart that could share a step, if anything does."""
    for name in [x for x in seen.not_traced if x in seen.marked]:
        return _to_trace(name, seen.not_traced[name])
    if seen.examples > 1 and seen.singly.total() > seen.steps.total() / 2:
        name = seen.singly.most_common(1)[0][0]
        what = f"the operator that the step of {name} names" if name in seen.functions else name
        return f"Replace {what}, which runs one call at a time."
    for name, steps in seen.steps.most_common():
        if steps > seen.steps.total() / 4 and (why := string_that_varies(seen.strings[name])):
            return f"Change {name} so that its calls share steps. It {why}. {why.remedy}"
        if steps > seen.steps.total() / 4 and seen.calls[name] < _FEW_ROWS * steps:
            if len(seen.functions[name]) >= max(seen.examples, 3):
                return f"Mark {name} once, outside forward. Each example now makes its own."
            if len(seen.shapes[name]) > 3:
                return (
                    f"Write {name} for one example and mark it with td.traced. Under td.batched, "
                    f"its {len(seen.shapes[name])} shapes cannot share a step."
                )
    return None


def _to_trace(name: str, reason: Reason) -> str:
    return f"Change {name} so that it can be traced. It {reason}. {reason.remedy}"


def _of_time(seen: Findings, seconds: dict[str, float]) -> str:
    total, calls = sum(seconds[x] for x in (RECORDING, PLANNING, STEPS)), seen.calls.total()
    records_much, reads = seconds[RECORDING] > _MUCH * total, seen.plans > 1 or seen.is_in_lockstep
    is_narrow = calls < _FEW_ROWS * seen.steps.total()
    if seen.plain_calls > calls / 2 and (records_much or not seen.is_recorded_ahead):
        for name in reversed(seen.not_traced):  # the innermost
            return _to_trace(name, seen.not_traced[name])
        part = "the code between two reads of a value" if reads else "the model, or else its cell,"
        if any(seen.functions.values()):
            part = "the code before and after your operations"
        return f"Trace {part} as one function. Each torch call is now recorded by itself."
    if is_narrow and seen.examples < _LARGE_BATCH / 4:
        return "Give it more examples at once. Its steps have hardly any calls to share them."
    if records_much and not (reads or seen.is_recorded_ahead) and calls > 4 * seen.examples:
        return "Record ahead: keep model.weave(example), or give a DataLoader model.collate."
    is_short = seconds[STEPS] < _SHORT_STEP * seen.steps.total()
    if seen.may_fuse and seen.fusable_calls > calls / 2 and is_short and not records_much:
        return "Leave out fuse=False. Its steps are short, so much of their time is Python."
    if records_much and calls > 4 * seen.examples and not seen.is_in_lockstep:
        return "Make fewer calls: mark all that lies between two reads as one operation."
    if seconds[STEPS] < (1 - _MUCH) * total and seen.examples < _LARGE_BATCH:
        return "Use larger batches, which share the costs of planning and of each step."
    if records_much:
        return "None. Its examples do so little work that recording takes much of the time."
    return "None. Little of the time is treefold's own, or the batch is too quick to tell."
