"""A recorder that tries to trace each module and function that the examples call.

Calls of modules are caught through the slot that `Module.compile` uses. Calls of functions are
caught in their callers, which run from rewritten code for as long as that leads to any trace.
"""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from treefold._auto.choices import Choice, Choices, Way
from treefold._auto.source import RunCode, with_code, with_hook
from treefold._device.transfers import HOST
from treefold._eager.recorder import EagerRecorder
from treefold._eager.traced_calls import Callee, Declined, NotTraced, Scope
from treefold._ir.outcome import STATIC, Outcome
from treefold._ir.pattern import Details
from treefold._ir.reason import Cause, Reason
from treefold._ir.rows import RowType
from treefold._journal import current, note
from treefold._ops.context import context
from treefold._ops.namespace import Namespace
from treefold._ops.target import Marked, Target, identity
from treefold._ops.traced import MAX_REPEATED_WORK, TracedKind
from treefold._pause.isolation import Isolation
from treefold._pause.runner import fork
from treefold._ragged.arrays import ints
from treefold._record.arguments import MAX_STACKED_REUSED
from treefold._record.builder import CALLS_PER_READ
from treefold._record.recorder import Job
from treefold._torch.calls import Args, Func, Kwargs
from treefold._torch.internals import (
    function_mode_count,
    inside_autograd_function,
    inside_func_transform,
)
from treefold._torch.modules import is_called_as_usual, runs_hooks
from treefold._torch.patches import ModuleCalls
from treefold._trace.trace import Sizes, Trace
from treefold._tuning import thresholds

_INSIDE_FUNCTION = Declined(
    Reason(Cause.EFFECT, "is inside a function that torch differentiates"), Scope.CALL
)
_TENSOR = torch.tensor
_INTEGER, _INTEGERS = RowType((), torch.int64), RowType((1,), torch.int64)
_MAX_FRUITLESS = 256  # calls of rewritten code under which nothing is traced
_CALLS_PER_PRELUDE = 8  # torch calls that are recorded in the time of one traced call that reads
_FEW_READS = 8  # a library's function with more is a loop of its own, and is not tried


def choices_for(namespace: Namespace) -> Choices:
    return namespace.learned.of(Choices, key=namespace.flags())


def choice_for_model(choices: Choices, function: object) -> Choice:
    if isinstance(function, nn.Module) and is_called_as_usual(function):
        return choices.of_module(function, is_model=True)
    return choices.of_callable(function)


def traced_where_it_pays(function: Func) -> Func:
    """Return a model's function as its examples are to call it."""

    def enter(*args: object, **kwargs: object) -> object:
        recorder = context.recorder
        is_on = isinstance(recorder, AutoRecorder) and recorder.choices
        return (recorder.entry(function) if is_on else function)(*args, **kwargs)  # type: ignore[attr-defined]

    return function if isinstance(function, Marked) else enter


class AutoRecorder(EagerRecorder):
    """Records examples, with one call for each function that can be traced."""

    def __init__(self, job: Job, isolation: Isolation) -> None:
        super().__init__(job, isolation)
        self.choices = choices_for(job.namespace) if job.traces else None
        self.sizes: Sequence[Sizes] = ()
        """The sizes of all the examples, if they are known and differ only in those."""
        self.declined: dict[Choice, Reason] = {}
        """What is not to be tried again in this batch."""
        self._entry: Choice | None = None
        # A recursive function is asked for again and again. By the id of its code, these are the
        # last such function, its owner, and what to call in its place.
        self._last_opened: dict[int, tuple[FunctionType, object, Func]] = {}
        # By the id of a run: its globals, itself, its choice and the key of its shortcut.
        self._runs: dict[int, tuple[object, RunCode, Choice, Hashable]] = {}
        self._opened: dict[int, Choice] = {}  # by the id of their rewritten code

    @contextmanager
    def recording(self) -> Iterator[None]:
        try:
            if self.choices:
                MODULE_CALLS.start(self)
            with super().recording():
                yield
        finally:
            MODULE_CALLS.stop(self)

    def entry(self, function: Func) -> Func:
        """Return what to call in place of the model's own function."""
        assert self.choices is not None
        self._entry = choice = choice_for_model(self.choices, function)
        is_caught = isinstance(function, nn.Module) and is_called_as_usual(function)
        return function if is_caught else self._way(choice, function)

    def function(self, function: FunctionType | MethodType) -> Func:
        """Return what to call in place of a function or a method."""
        assert self.choices is not None
        is_method = type(function) is MethodType
        inner, owner = (function.__func__, function.__self__) if is_method else (function, None)  # type: ignore[union-attr]
        if type(inner) is not FunctionType:
            return function
        last = self._last_opened.get(id(inner.__code__))
        if last and last[0] is inner and last[1] is owner:
            return last[2]
        if (choice := self.choices.of_function(inner, owner)).way is Way.PLAIN:
            return _fork if function is fork else function
        found = self._way(choice, function)
        if choice.way is Way.OPENED and choice.is_useful and not inner.__defaults__:
            self._last_opened[id(inner.__code__)] = inner, owner, found
        return found

    def module(self, module: nn.Module) -> Func | None:
        """Return what to call in place of a module, or None to call it as usual."""
        assert self.choices is not None
        choice = self.choices.of_module(module)
        if choice.way is Way.PLAIN and not (choice.reason and current.journal):
            return None
        return self._way(choice, module if is_called_as_usual(module) else module._call_impl)

    def _way(self, choice: Choice, function: Func) -> Func:
        if choice.way is Way.WATCHED:
            return partial(self._watch, choice, function)
        if choice.way is Way.TRACED and choice not in self.declined:
            return partial(self._try, choice, function)
        return self._inline(choice, function, choice.reason or self.declined.get(choice))

    def _watch(self, choice: Choice, function: Func, /, *args: object, **kwargs: object) -> object:
        """Run a library's function, and try it next time only if it records several calls.

        Libraries have many small functions, and each try takes milliseconds.
        """
        example, before = self.builder.example, self.builder.example.calls
        has_tensors = any(issubclass(type(x), Tensor) for x in (*args, *kwargs.values()))
        result = (self._inline(choice, function) if has_tensors else function)(*args, **kwargs)
        if choice.way is Way.WATCHED:
            calls = example.calls - before
            way = Way.TRACED if calls < CALLS_PER_READ * _FEW_READS else Way.OPENED
            choice.way = way if calls > thresholds.traced_torch_calls else Way.PLAIN
        return result

    def run_of(self, run: RunCode, variables: dict[str, object], args: Args) -> object:
        """Record a run of statements as one call, or return None if they are to run as they are."""
        assert self.choices is not None
        if not (known := self._runs.get(id(run))) or known[0] is not variables:
            choice = self.choices.of_run(run.code, variables)
            known = self._runs[id(run)] = variables, run, choice, _key_of(choice.keep)
        _, _, choice, key = known
        if choice.way is not Way.TRACED or (self.declined and choice in self.declined):
            return None
        if run.takes_data:
            if variables.get("torch") is not torch or torch.tensor is not _TENSOR:
                return None
            args = *args[:-1], self._tensor_of(*args[-1])
        # Once a run is known to serve, it needs none of the bookkeeping of `_traced`.
        shortcut = choice.served >= _MAX_FRUITLESS and self.shortcuts.get(key)
        if shortcut and not inside_func_transform() and (found := shortcut(args)) is not None:
            choice.served += 1
            choice.budget.served += 1
            return found
        found = self._traced(choice, choice.keep, args, {})  # type: ignore[arg-type]
        return None if type(found) is Declined else found

    def _tensor_of(self, data: Any, dtype: torch.dtype | None, device: Any) -> Tensor:
        """Return `torch.tensor(data)`. For an integer, alone or in a list, that is a constant."""
        is_list = type(data) is list and len(data) == 1
        builder, placement = self.builder, self.placement
        number = data[0] if is_list else data
        # Another function mode, or a device, may have its own idea of what the call gives.
        is_usual = function_mode_count() == 1 and not (placement.is_needed or placement.stages)
        is_usual = is_usual and dtype in (None, torch.int64) and device in (None, HOST, "cpu")
        if not (type(number) is int and is_usual and -(2**63) <= number < 2**63):
            return torch.tensor(data, dtype=dtype, device=device)
        if is_list:
            value = builder.constants.add_exact(_INTEGERS, ints(data))
            return builder.pending(_INTEGERS, value)
        return builder.pending(_INTEGER, builder.constants.add_integer(number))

    def _try(self, choice: Choice, function: Func, /, *args: object, **kwargs: object) -> object:
        if type(found := self._traced(choice, function, args, kwargs)) is Declined:
            return self._inline(choice, function, found.reason)(*args, **kwargs)
        return found

    def _traced(self, choice: Choice, function: Func, args: Args, kwargs: Kwargs) -> object:
        """Record a call by its trace and return its result, or else return `Declined`."""
        if inside_func_transform():
            return _INSIDE_FUNCTION
        key = _key_of(function)
        shortcut = None if kwargs else self.shortcuts.get(key)
        if shortcut is None or (found := shortcut(args)) is None:
            if inside_autograd_function():
                return _INSIDE_FUNCTION
            callee = Callee(Target(function, is_traced=True), key, _Judge(self, choice, function))
            if type(found := self.traced_calls.call(callee, args, kwargs)) is Declined:
                choice.note(found)
                if found.scope is not Scope.CALL:
                    self.declined[choice] = found.reason
                return found
        # A recursive function may have its first trace before its callers have all been met.
        if choice.served < _MAX_FRUITLESS and _owner_if_module(function) is None:
            self._note_useful(sys._getframe(1))
        choice.served += 1
        choice.budget.served += 1
        return found

    def _note_useful(self, frame: FrameType | None) -> None:
        while frame:
            if choice := self._opened.get(id(frame.f_code)):
                choice.is_useful = True
            frame = frame.f_back

    def _inline(self, choice: Choice, function: Any, reason: Reason | None = None) -> Func:
        """Return what runs a function's Python, with its own callees tried if that may pay."""
        if reason and current.journal:
            note(NotTraced(self.namespace.title(Target(function)), reason, is_marked=False))
        choice.inlined += 1
        is_fruitless = choice.inlined > _MAX_FRUITLESS and not choice.is_useful
        if is_fruitless and choice.way is Way.OPENED:
            choice.way = Way.PLAIN
        if (module := _owner_if_module(function)) is not None:
            if is_fruitless or runs_hooks(module):
                return module._call_impl
            function = module.forward
        inner: Any = function.__func__ if type(function) is MethodType else function
        is_open = type(inner) is FunctionType and not is_fruitless
        run_hook = None if choice.is_library else _run
        if not (is_open and (code := with_hook(inner.__code__, _callee, run_hook))):
            return function  # type: ignore[no-any-return]
        self._opened[id(code)], new = choice, with_code(inner, code)
        return new if inner is function else MethodType(new, function.__self__)


def _key_of(function: object) -> Hashable:
    return identity(function), "unmarked"


def _owner_if_module(function: object) -> nn.Module | None:
    """Return the module that a call of this function is a call of, if there is one."""
    if isinstance(function, nn.Module):
        return function if is_called_as_usual(function) else None
    is_call = type(function) is MethodType and function.__name__ == "_call_impl"
    return function.__self__ if is_call else None  # type: ignore[attr-defined]


class _Judge:
    """Decides for one call whether a trace is worth making and using."""

    def __init__(self, recorder: AutoRecorder, choice: Choice, function: Func) -> None:
        self._recorder, self._choice, self._function = recorder, choice, function

    def before_probe(self) -> Declined | None:
        choice, module = self._choice, _owner_if_module(self._function)
        is_free = not choice.has_tried and self._recorder.namespace.learned.has_module(module)
        choice.has_tried = True
        return None if is_free else choice.budget.spend()

    def before_use(self, trace: Trace, kind: TracedKind, details: Details) -> Declined | None:
        recorder, choice = self._recorder, self._choice
        if choice is not recorder._entry:
            if declined := _costly_inside(trace, kind.traces.first(trace).outcome, details):
                return declined
        elif declined := _unfit_for_most(trace, recorder.sizes):
            return declined
        else:
            recorder.sizes = ()
        if choice.is_library and kind.traces.is_random:  # its first call drew in another order
            return Declined(Reason(Cause.OTHER, "draws random numbers"), Scope.ALWAYS)
        if (prelude := trace.prelude) and prelude.work > MAX_REPEATED_WORK:  # it would run twice
            return Declined(prelude.reason, Scope.BATCH)
        return None


def _unfit_for_most(trace: Trace, sizes: Sequence[Sizes]) -> Declined | None:
    """Decline a trace of the whole model that few of the examples, with these sizes, could use."""
    for reason in filter(None, map(trace.broken_pin, sizes)):
        return Declined(reason, Scope.ALWAYS)
    first = trace.prelude.reads[0] if trace.prelude else trace
    if sum(first.check(x) is not None for x in sizes) >= len(sizes) / 3:
        return None
    what = "goes its own way for nearly every size or number"
    return Declined(Reason(Cause.MANY_KINDS, what), Scope.CALL)


def _costly_inside(trace: Trace, outcome: Outcome, details: Details) -> Declined | None:
    """Decline a trace of a part of the model whose torch calls the tape would handle better."""
    if outcome.overwrites or any(base not in (None, STATIC) for base, _ in outcome.views):
        return Declined(Reason(Cause.OTHER, "views or writes to its argument"), Scope.ALWAYS)
    if trace.prelude and trace.torch_calls < _CALLS_PER_PRELUDE:
        return Declined(Reason(Cause.LITTLE_WORK, "does little but read a value"), Scope.ALWAYS)
    for place, x in enumerate(details):  # a step copies its operands whole
        if type(x) is RowType and x.numel > MAX_STACKED_REUSED and place in trace.only_indexed:
            return Declined(Reason(Cause.OTHER, "takes a part of a large argument"), Scope.CALL)
    return None


def _callee(function: Any) -> Any:
    """Return what rewritten code is to call in place of something."""
    if type(function) is FunctionType or type(function) is MethodType:
        recorder = context.recorder
        if isinstance(recorder, AutoRecorder) and recorder.choices:
            return recorder.function(function)
    return _map if function is map else function


def _passed_on(function: Func) -> Func:
    """Return what `map` or `fork` is to call in place of a function, perhaps after the batch."""
    if (found := _callee(function)) is function or type(found) is not partial:
        return found  # type: ignore[no-any-return]
    return lambda *args: _callee(function)(*args)  # since a try belongs to one recorder


def _map(function: Func, /, *iterables: Iterable[object], **options: object) -> Iterator[object]:
    return map(_passed_on(function), *iterables, **options)


def _fork(f: Func, items: Iterable[object]) -> list[object]:
    return fork(_passed_on(f), items)


def _run(runs: Sequence[RunCode], number: int, *args: object) -> object:
    """Return the results of a run of the caller's statements, or None if it is to make them."""
    recorder = context.recorder
    if not (isinstance(recorder, AutoRecorder) and recorder.choices):
        return None
    return recorder.run_of(runs[number], sys._getframe(1).f_globals, args)


def _module_call(module: nn.Module) -> Callable[..., object] | None:
    if (recorder := context.recorder) is None:
        context.on_module_call()
    is_on = isinstance(recorder, AutoRecorder) and recorder.choices
    return recorder.module(module) if is_on else None  # type: ignore[attr-defined]


MODULE_CALLS = ModuleCalls(_module_call)
