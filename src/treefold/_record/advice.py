"""Warn, once for each model, if most of its work is not batched, or a trace failed."""

from collections import Counter
from collections.abc import Callable, Sized

from treefold._ops.namespace import Learned
from treefold._ops.traced import TracedKind
from treefold._record.recorder import Recorder
from treefold._torch.frames import warn

_MIN_EXAMPLES, _MAX_SIZES = 8, 3  # a few sizes that stay apart still make large steps
_SHARE = 1 / 3  # of the operators; a call that runs alone costs many times one that does not


def warn_if_slow(recorder: Recorder, examples: Sized, alone: Counter[str]) -> None:
    """Warn of a batch's worst obstacle. `alone` counts by line the reads that could not pause."""

    def advice() -> str:
        if message := _mostly_singly(recorder):
            return message
        if alone.total() >= len(examples):
            return (
                f"examples cannot pause at {alone.most_common(1)[0][0]}, so the calls that they "
                "need there run one at a time"
            )
        counted = recorder.not_in_steps.items()  # a first call or two may only fill a cache
        return next((f"{x}, which is slower" for x, count in counted if count > 2), "")

    warn_once(recorder.namespace.learned, examples, advice)


def warn_once(learned: Learned, examples: Sized, advice: Callable[[], str]) -> None:
    """Warn if `advice` gives a message. That may be slow, so it is asked only if one is due."""
    if not learned.has_warned and len(examples) >= _MIN_EXAMPLES and (message := advice()):
        learned.has_warned = True
        warn(f"{message}. td.explain shows every step, and what to change.")


def _mostly_singly(recorder: Recorder) -> str:
    """Return a warning if a large share of the tape's calls run one at a time, or else ""."""
    tape, signatures = recorder.builder.tape, recorder.signatures
    kinds = [kind for kind in signatures.kinds() if isinstance(kind, TracedKind)]
    if not any(kind.has_obstacles for kind in kinds):
        return ""
    calls = Counter(tape.signatures_from(0))
    calls.update(signatures.at_once)
    total, slow = calls.total(), Counter[str]()
    for kind in kinds:
        for signature in kind.signatures.values():
            count, trace = calls[signature], signature.trace
            total += count * (len(trace.nodes) - 1) if trace and kind.target.is_traced else 0
            if trace and trace.singly:
                slow[f"{kind.name} {trace.singly[0]}"] += count * len(trace.singly)
            elif signature.singly or (signature.obstacle and len(kind.signatures) > _MAX_SIZES):
                slow[f"{kind.name} {signature.obstacle}"] += count
    if not slow.total() >= _SHARE * total > 0:
        return ""
    return (
        f"{slow.total() / total:.0%} of this model's calls run one at a time, so it may be no "
        f"faster than a loop: {slow.most_common(1)[0][0]}"
    )
