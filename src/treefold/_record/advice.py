"""Warn, once for each model, if most of its work is not batched, or a trace failed."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Sized

from treefold._ir.tape import Tape
from treefold._ops.families import Family
from treefold._ops.namespace import NameCache

_MIN_EXAMPLES, _MAX_SIZES = 8, 3  # a few sizes that stay apart still make large steps
_SHARE = 1 / 3  # of the operators; a call that runs alone costs many times one that does not


def warn_if_slow(
    cache: NameCache,
    tape: Tape,
    families: Collection[Family],
    examples: Sized,
    alone: Counter[str],
    not_in_steps: Counter[str],
) -> None:
    """`not_in_steps` counts, by its cause, each call of a marked function that was not one."""
    # A first call or two may only have filled a cache.
    causes = [f"{cause}, which is slower" for cause, count in not_in_steps.items() if count > 2]
    warn_once(
        cache,
        examples,
        lambda: _mostly_singly(tape, families) or _unpaused(alone, examples) or "".join(causes[:1]),
    )


def warn_once(cache: NameCache, examples: Sized, advice: Callable[[], str]) -> None:
    """`advice` is asked only if a warning is due, since it may go through the whole tape."""
    if not cache.has_warned and len(examples) >= _MIN_EXAMPLES and (message := advice()):
        cache.has_warned = True
        warnings.warn(f"{message}. td.explain shows every step, and what to change.", stacklevel=2)


def _unpaused(alone: Counter[str], examples: Sized) -> str:
    if alone.total() < len(examples):
        return ""
    return (
        f"examples cannot pause at {alone.most_common(1)[0][0]}, so the calls that they need there "
        "run one at a time"
    )


def _mostly_singly(tape: Tape, families: Collection[Family]) -> str:
    if not any(family.has_obstacles for family in families):
        return ""
    calls = Counter(tape.signatures_from(0))
    total, slow = calls.total(), Counter[str]()
    for family in families:
        for entry in family.entries.values():
            signature = entry.signature
            count, trace = calls[signature] + entry.at_once, signature.trace
            total += entry.at_once + (
                count * (len(trace.nodes) - 1) if trace and family.target.traced else 0
            )
            if trace and trace.singly:
                slow[f"{signature.name} {trace.singly[0]}"] += count * len(trace.singly)
            elif signature.singly or (signature.obstacle and len(family.entries) > _MAX_SIZES):
                slow[f"{signature.name} {signature.obstacle}"] += count
    if not slow.total() >= _SHARE * total > 0:
        return ""
    return (
        f"{slow.total() / total:.0%} of this model's calls run one at a time, so it may be no "
        f"faster than a loop: {slow.most_common(1)[0][0]}"
    )
