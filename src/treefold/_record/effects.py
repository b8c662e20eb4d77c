"""Record a call that does more than make new values of a fixed size.

It may return lists or its own argument, write to an argument, or be unable to wait.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treefold._ir.arrays import ints
from treefold._ir.containers import leaves, map_leaves
from treefold._ir.outcome import AT_ONCE, STATIC
from treefold._ir.signature import Batch, first_positions
from treefold._ir.structure import build
from treefold._ir.values import materialise
from treefold._ops.signature import Recorded
from treefold._record.aliases import Aliases
from treefold._record.builder import Entry, TapeBuilder
from treefold._record.groups import point_at
from treefold._record.pending import Pending, PendingGroup
from treefold._record.reading import Reader
from treefold._run.blame import name_operation
from treefold._run.executor import Executor
from treefold._torch.internals import inside_autograd_function, shares_memory, version


class Effects:
    def __init__(
        self, builder: TapeBuilder, reader: Reader, executor: Executor, weaving: bool
    ) -> None:
        self._builder, self._reader, self._observer = builder, reader, executor.observer
        self._weaving, self._grad = weaving, torch.is_grad_enabled()
        self.aliases = Aliases(builder)

    def record(
        self, entry: Entry, operands: list[int], lengths: Sequence[int], args: Any, kwargs: Any
    ) -> Any:
        """Returns what the call would."""
        signature, outcome = entry.signature, entry.signature.outcome
        if self._grad and not signature.call_mode.grad and inside_autograd_function():
            raise RuntimeError(
                "an autograd.Function cannot be applied to pending values, or its backward would "
                "never run. Apply it inside a td.batched operation."
            )
        if outcome.same and not outcome.overwrites and self._is_returned_as_is(entry, args[0]):
            return args[0]
        targets: list[Pending | None] = []
        if outcome.overwrites:
            given = _pending_in(args, kwargs)
            if signature.target.lifted and not given:
                return self._call_at_once(signature, args, kwargs)
            try:
                targets = self._targets(signature, operands, lengths, given)
            except RuntimeError as error:
                name_operation(error, signature.name)
                raise
        if outcome.method == AT_ONCE:
            entry.at_once += 1
            return self._call_at_once(signature, args, kwargs)
        if (
            signature.target.lifted or signature.target.traced
        ) and not signature.results:  # an answer from the type alone
            return build(outcome.results, iter(()))

        results = self._builder.record_slots(entry, operands, lengths)
        for target, new in zip(targets, results[len(results) - len(targets) :], strict=True):
            if target is not None:
                point_at(target, new)
        return args[0] if outcome.same and targets else build(outcome.results, iter(results))

    def _is_returned_as_is(self, entry: Entry, x: Any) -> bool:
        """The probe saw a contiguous tensor, in today's dtypes. A view or a weave may differ."""
        if type(x) is PendingGroup:
            return True
        if type(x) is not Pending or self._weaving:
            return False
        return self.changes_nothing(entry) or not self.aliases.may_be_view(x.value)

    def changes_nothing(self, entry: Entry) -> bool:
        """Whether a call returns its argument whatever the strides, as dropout does in `eval`."""
        outcome, (function, _, lifted, _) = entry.signature.outcome, entry.signature.target
        by_strides = not lifted or function is Tensor.contiguous or function is Tensor.to
        return outcome.same and not (outcome.overwrites or by_strides or self._weaving)

    def _targets(
        self,
        signature: Recorded,
        operands: list[int],
        lengths: Sequence[int],
        given: Sequence[Pending],
    ) -> list[Pending | None]:
        """The pending value in each slot that is written to. None for a copy, such as a list's."""
        starts, targets = first_positions(signature.arguments, lengths), []
        own = {x.value: x for x in given if x.example is self._builder.example}
        for slot in signature.outcome.overwrites:
            target = None
            if slot == STATIC or signature.arguments[slot].list_index < 0:
                value = None if slot == STATIC else operands[starts[slot]]
                if value is not None and (target := own.get(value)) is not None:
                    self.aliases.require_alone(target)
                elif value is None or self._builder.constants.is_tensor(value):
                    raise RuntimeError(
                        "a call that runs later writes to a real tensor, which would not see the "
                        "change. Make a new tensor instead: x = x + y, torch.stack(rows), or a "
                        "clone inside the operation."
                    )
            targets.append(target)
        return targets

    def _call_at_once(self, signature: Recorded, args: Any, kwargs: Any) -> Any:
        """Make a torch call on real tensors, after computing them."""
        example, constants = self._builder.example, self._builder.constants
        example.calls += 1
        if example.calls > self._builder.max_calls:
            raise self._builder.runaway()
        given = {id(x): x for x in _pending_in(args, kwargs)}
        own = {key: x for key, x in given.items() if x.example is example}
        self._reader.wait_for(list(own.values()))
        if self._observer:
            self._observer.step(signature, Batch(1, ()), ints([example.index]))
        real = {key: materialise(x) for key, x in given.items()}
        before = {key: version(tensor) for key, tensor in real.items()}
        args, kwargs = map_leaves(lambda x: real.get(id(x), x), (args, kwargs or {}))
        result = signature.target.function(*args, **kwargs)

        for key, x in own.items():
            if version(real[key]) != before[key]:
                x.value = constants.add(real[key])[1]
                if isinstance(x, PendingGroup):
                    x.members = constants.add_rows(real[key])[1]
            if result is real[key]:
                return x
            if isinstance(result, Tensor) and shares_memory(result, real[key]):
                constants.add(real[key])  # so that a write through this view raises
        return result


def call_on_graph(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make a call that works on autograd's graph, which only real tensors are in."""
    if _pending_in(args, kwargs):
        action = "setting an attribute" if function.__name__ == "__set__" else function.__name__
        raise RuntimeError(
            f"{action} cannot be used with a pending value, which is not in autograd's graph yet. "
            "Do it inside a td.batched operation, or on the batch's result."
        )
    return function(*args, **kwargs)


def _pending_in(args: Any, kwargs: Any) -> list[Pending]:
    if len(args) < 3 and not kwargs and all(isinstance(x, Tensor | int | float) for x in args):
        return [x for x in args if isinstance(x, Pending)]  # `x += y`, quickly
    return [x for x in leaves((args, kwargs)) if isinstance(x, Pending)]
