"""Run a batch's examples, with their calls going onto one tape.

A call takes one way down: `Arguments` splits it into operands and a key, the `SignatureCache` finds
its signature by that key, and the `TapeBuilder` puts it on the tape and gives pending values. The
`Evaluator` later sends the tape on to be planned and run.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import count
from typing import Any, Self, cast

import torch

from treefold._eager.aliases import held_values
from treefold._eager.deferred import deferred, make_deferred_calls
from treefold._eager.effects import Effects
from treefold._eager.functions import unseen_function
from treefold._eager.groups import as_ragged
from treefold._eager.lifted import LiftedArguments
from treefold._eager.methods import install_methods
from treefold._eager.placement import Placement
from treefold._eager.torch_calls import TorchCalls
from treefold._ir.containers import map_leaves
from treefold._ir.outcome import NeedsLoop
from treefold._ir.values import Setting
from treefold._ops.arguments import Arguments, Key, UnknownMembers
from treefold._ops.context import context, switched
from treefold._ops.empty_lists import guess_members
from treefold._ops.namespace import Namespace
from treefold._ops.target import Marked
from treefold._pause.isolation import Isolation
from treefold._pause.reading import Ended, Reader
from treefold._pause.runner import Runner, Stop
from treefold._pause.sharing import Sharing
from treefold._plan.plan import Output
from treefold._record.advice import warn_if_slow
from treefold._record.builder import CALLS_PER_LEVEL, TapeBuilder
from treefold._record.evaluator import Evaluator, all_values_of
from treefold._record.pending import Example, Pending
from treefold._record.signatures import SignatureCache
from treefold._record.thread_state import Outside
from treefold._record.weights import Weights
from treefold._run.blame import name_example, name_operation
from treefold._run.executor import Executor
from treefold._torch.internals import inside_autograd_function, without_function_modes
from treefold._torch.mode import current_mode

_FEW_EXAMPLES = 4

install_methods()


class Recorder:
    """One batch, or one weave. Use it in a `with` block, which ends its pending values' batch."""

    def __init__(
        self,
        namespace: Namespace,
        setting: Setting,
        executor: Executor,
        max_calls: int | None,
        isolation: Isolation | None = None,
    ) -> None:
        """Without an `isolation` it makes a weave, whose examples never pause."""
        weaving = isolation is None
        self.isolation = isolation = isolation or Isolation(Sharing(None))
        self.namespace, self.setting, self.weaving = namespace, setting, weaving
        builder = self.builder = TapeBuilder(setting, max_calls)
        outside = self.outside = Outside()
        self.runner = Runner(builder.max_calls // CALLS_PER_LEVEL)
        self.arguments = Arguments(builder.constants, Pending)
        self.weights = Weights(namespace, setting.device)
        self.evaluator = Evaluator(builder.tape, builder.constants, executor)
        self.signatures = SignatureCache(
            builder, namespace, outside, self.evaluator.known, lambda: isolation.seeds
        )
        self.shortcuts = self.signatures.shortcuts
        self.reader = Reader(builder, self.evaluator, self.runner, outside, weaving, isolation)
        self._effects = Effects(builder, self.reader, executor, weaving)
        self.placement = Placement(builder.constants, self.weights, weaving)
        self.torch_calls = TorchCalls(
            builder, self.signatures, self._effects, self.weights, self.reader, self.placement
        )
        self._lifted = LiftedArguments(builder, self.weights, self._effects.writes)
        self.aliases = self._effects.aliases
        self.evaluator.held = partial(held_values, builder, self.aliases)
        self.examples: list[Example] = []
        self._finished, self._not_in_steps = False, Counter[str]()
        self.has_inlined = False
        """Whether the Python of a traced function has run as the example's own."""
        self.unfollowed = ""
        """The message for a call that came from code which cannot be followed, if one has."""

    def run(
        self, function: Callable[[int], Any], indices: Iterable[int], limit: int | None = None
    ) -> list[Any]:
        """Run `function(index)` as each example. Its results hold pending values.

        One that `isolation` has withdrawn gives None.
        """
        errors: dict[int, Exception] = {}

        def run_one(example: Example) -> Any:
            result, error = self._attempt(example, partial(function, example.index))
            if error is not None and error is self.evaluator.failure:  # which has its own example
                raise error
            # It is raised once the older examples have ended, which it may have needed to wait for.
            if error is not None and example.index not in self.isolation.withdrawn:
                name_example(error, example.index, self.evaluator.executor.examples)
                errors[example.index], example.errors = error, (error,)
                self.isolation.withdraw_from(example.index + 1)
            return result

        self.examples = [Example(self.reader, index) for index in indices]
        self.shortcuts.has_many_examples = len(self.examples) > _FEW_EXAMPLES
        catch_up = partial(self.reader.catch_up, self._compact)
        with switched(recorder=self), self.torch_calls:
            results = self.runner.run(run_one, self.examples, limit, catch_up, self._enter)
        if not self.weaving:
            self.isolation.verify()
        if failed := errors.keys() - self.isolation.withdrawn:
            raise errors.pop(min(failed))
        for index, failure in self.isolation.failures.items():
            name_example(failure, index, self.evaluator.executor.examples)
            raise failure
        return results

    def _attempt(
        self, example: Example, function: Callable[[], Any]
    ) -> tuple[Any, Exception | None]:
        """Run one example, unless no more may start. Gives its result or its error."""
        if not self.isolation.admit(example):
            return None, None
        try:
            return self.settled(function()), None
        except Stop:
            return None, None
        except Exception as error:
            if (cause := self.unfollowed) and cause not in str(error):  # TorchScript drops it
                error.add_note(cause)
            return None, error
        finally:
            self.isolation.end(example)

    def settled(self, result: Any) -> Any:
        """An example's result, with nothing in it or elsewhere still deferred."""
        if not self.builder.has_stand_ins:
            return result
        make_deferred_calls(self.builder)
        return self._effects.settled(result)

    def below_autograd(self, operator: Any, x: Any) -> Any:
        """The two calls that torch's C++ makes of a pending value by itself, or None."""
        if operator is torch.ops.aten.view.default and inside_autograd_function():
            raise unseen_function()  # which has returned its input as it is
        if operator is not torch.ops.aten.detach.default or type(x) is not Pending:
            return None

        def variable() -> Any:  # of `Variable(x)`, which sets the flag on what it is given
            with without_function_modes():
                is_leaf = torch.Tensor.requires_grad.__get__(ref())  # type: ignore[attr-defined]
            return own.detach().requires_grad_() if is_leaf else own.detach()

        own = self.builder.pending(x.row_type, x.value)
        ref = weakref.ref(result := deferred(self.builder, x.row_type, variable))
        return result

    def call(self, operation: Marked, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record a call of a marked operation, and return what it would."""
        if self.builder.has_stand_ins:
            args, kwargs = self._effects.settled((args, kwargs))
        if operation._target.traced:
            return self._call_traced(operation, args, kwargs)
        split = self.arguments
        try:
            with self.placement.for_operation(operation, (args, kwargs)):
                arguments = self._split(operation, args, kwargs)
        except Exception as error:
            name_operation(error, self.namespace.title(operation._target))
            raise
        return self.record(operation, arguments, split.operands, split.lengths, args, kwargs)

    def _split(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Key:
        try:
            return self.arguments.of_call(operation, args, kwargs)
        except UnknownMembers as error:
            with self.outside.entered(), switched(setting=self.setting):
                guess_members(error, operation, operation, (args, kwargs), self.setting)
        return self._split(operation, args, kwargs)

    def record(
        self,
        operation: Marked,
        arguments: Key,
        operands: list[int],
        lengths: Sequence[int],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """The same, for arguments that are split already."""
        mode = current_mode()
        key = operation._key, mode, arguments
        entry = self.signatures.entries.get(key)
        if entry is None or not entry.signature.surroundings.hold():
            entry = self.signatures.find(key, operation, operands, lengths)
            if any(type.device for type in entry.types):
                self.placement.spread()
        if entry.is_plain and args and not kwargs:
            self.shortcuts.note(operation, entry, args)
        if not entry.usual:
            if obstacle := entry.signature.obstacle:
                cause = f"{entry.signature.name} runs one call at a time, since it {obstacle}"
                if self.weaving:
                    raise NeedsLoop(cause)
                self._not_in_steps[cause] += 1
            writes = entry.signature.outcome.overwrites
            if writes and self._effects.prepare_write(entry, operands, lengths, args, kwargs):
                return self.call(operation, args, kwargs)
            return self._effects.record(entry, operands, lengths, args, kwargs)
        return self.builder.record(entry, operands, lengths)

    def _call_traced(self, operation: Marked, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target, split, cache = operation._target, self._lifted, self.signatures
        constants, known = self.builder.constants, self.builder.tape.values
        with self.placement.for_operation(operation, (args, kwargs)), without_function_modes():
            form, details = split.split(target.function, args, kwargs, traced=True)
        operands, groups = split.operands, split.groups
        repeats = len(set(operands)) < len(operands)
        if repeats and self.weaving:  # a weave's signatures would not tell
            constants.take_back(known)
            self.has_inlined = True
            return target.function(*args, **kwargs)
        same = tuple(map(operands.index, operands)) if repeats else ()
        key = operation._key, current_mode(), form, (groups, same) if groups or same else ()
        family = cache.traced_family(key, target)
        entry = family.entries.get(details)
        if entry is None and not family.is_refused:
            entry = cache.add_case(family, details, operands, groups)
        written = entry.signature.outcome.overwrites if entry else ()
        if entry is None or any(constants.is_tensor(operands[slot]) for slot in written):
            if (observer := self.evaluator.executor.observer) or self._not_in_steps.total() < 16:
                name = self.namespace.title(target)
                reason = "writes to a real tensor" if entry else family.why_not_traced(details)
                self.has_inlined = True
                if observer:
                    observer.not_traced(name, reason or family.effect)
                cause = f"{name} is not traced, since it {reason or family.effect}"
                self._not_in_steps[f"{cause}. Its torch calls are recorded one by one"] += 1
            constants.take_back(known)
            return target.function(*args, **kwargs)
        ragged = entry.signature.trace.groups
        if entry.is_plain and not (kwargs or ragged or repeats):
            self.shortcuts.note(operation, entry, args)
        if entry.usual:
            result = self.builder.record(entry, operands, ())
        else:
            result = self._effects.record(entry, operands, (), args, kwargs)
        if not ragged:
            return result
        places = count()
        return map_leaves(
            lambda x: as_ragged(x) if isinstance(x, Pending) and next(places) in ragged else x,
            result,
        )

    def finish(self, outputs: Sequence[Output], extras: Sequence[torch.Tensor]) -> list[Any]:
        """Run all calls, and return a tensor for each of `outputs` and then of `extras`."""
        self.signatures.require_unchanged_bulk()
        if withdrawn := self.isolation.withdrawn:
            self.evaluator.load_constants()
            remaining = [x.index for x in self.examples if x.index not in withdrawn]
            self.evaluator.compute_examples(remaining, (), later=outputs)
            self.evaluator.abandon_rest()
        families = self.signatures.families.values()
        cache, tape = self.namespace.cache, self.builder.tape
        warn_if_slow(cache, tape, families, self.examples, self.reader.alone, self._not_in_steps)
        self.reader.true_places = {}
        frugal = not self.outside.mode.grad or any(len(x.entries) > 1 for x in families)
        kept = self.builder.in_use()
        self._effects.require_unwritten_arrays(
            x for output in outputs for x in output.values.tolist()
        )
        self.evaluator.executor.extras = extras
        tensors = self.evaluator.finish(outputs, kept, last=frugal and not kept)
        self._finished = True
        return tensors

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Values that are still in use get what they need, and the others keep nothing alive."""
        device, self.reader.true_places = self.setting.device, {}
        ended = Ended(device, self.evaluator.executor if self._finished else None)
        kept, nothing = Example(ended, -1), Ended(device)
        for x in self.builder.in_use():
            x.example = x.example if x.example.errors else kept
        for example in self.examples:
            example.source = nothing
        self.signatures.forget()
        self._effects.close()
        if self._finished:
            self._effects.writes.finish()

    def _enter(self, example: Example | None) -> None:
        self.isolation.switch(example)
        example = example or NOBODY
        self.builder.example = self.arguments.example = example
        self.builder.constants.example = example.index

    def _compact(self) -> None:
        if not self.builder.pins and self.evaluator.worth_compacting():
            self.aliases.catch_up()
            self._effects.require_unwritten_arrays(all_values_of(self.builder.in_use()))
            self.aliases.renumber(self.evaluator.compact(self.builder.in_use()))
            for part in (self.signatures, self.builder.constants, self.weights):
                part.forget()


NOBODY = Example(Ended(torch.device("cpu")), -1)


def current_recorder() -> Recorder | None:
    """That of the example whose own code is running."""
    return cast(Recorder | None, context.recorder or None)


def apart() -> AbstractContextManager[None]:
    """A block that runs by itself, on real tensors, even if it is inside an example."""
    recorder = current_recorder()
    return recorder.outside.entered() if recorder else nullcontext()
