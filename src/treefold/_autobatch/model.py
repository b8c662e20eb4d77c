"""`autobatch`: a module over a batch of examples, from a function of one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from treefold._autobatch import weaving
from treefold._autobatch.callee import ChangedOutcome
from treefold._autobatch.collation import Collator, Schedule, circumstances, run_planned
from treefold._autobatch.constants import Setting
from treefold._autobatch.context import context, with_scratch
from treefold._autobatch.directory import Directory, Marked
from treefold._autobatch.pending import settle
from treefold._autobatch.probe import forget_outcomes
from treefold._autobatch.recorder import Recorder
from treefold._autobatch.results import Assemble, Results
from treefold._autobatch.weave import Precision, Weave, load, results_of
from treefold._autobatch.wrapper import Wrapper
from treefold._engine.executor import Executor, Observer
from treefold._engine.internals import has_hooks
from treefold._engine.mode import current_mode
from treefold._fuse.fuser import Fuser

MAX_CALLS = 2_000_000


class Autobatch(Wrapper):
    """What `autobatch` returns."""

    _function: Callable[..., Any]

    def __init__(
        self,
        function: Callable[..., Any],
        stack: bool,
        fuse: bool,
        max_rows: int | None,
        max_examples: int | None,
        max_calls: int | None,
        device: torch.device | str | None,
    ) -> None:
        limits = {"max_rows": max_rows, "max_examples": max_examples, "max_calls": max_calls}
        for name, limit in limits.items():
            if limit is not None and not (isinstance(limit, int) and limit > 0):
                raise ValueError(f"{name} must be a positive integer or None, not {limit!r}")
        unmarked = function.callee.function if isinstance(function, Marked) else function
        owner = getattr(unmarked, "__self__", None)
        super().__init__(owner if isinstance(owner, nn.Module) else function)
        vars(self)["_function"] = function  # not as a child, which would change the keys
        self._stack, self._max_rows, self._max_calls = stack, max_rows, max_calls
        self._max_examples = max_examples
        self._device = None if device is None else torch.device(device)
        self._fuser = Fuser() if fuse else None
        self._forms: dict[str, Any] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with apart():
            if len(args) == 1 and not kwargs and isinstance(args[0], Schedule):
                return self._run_schedule(args[0])
            return self._run(*batch_of(args, kwargs))

    @property
    def collate(self) -> Collator:
        """A `DataLoader`'s `collate_fn`, which records and schedules the batch in its worker."""
        return Collator(self)

    def weave(self, *args: Any, **kwargs: Any) -> Weave:
        """Record one example's calls, so that later batches need not run its Python again."""
        function = partial(self._function, *args, **kwargs)
        with apart():
            return self._weave(0, 1, partial(weaving.weave, function=function))

    def __setattr__(self, name: str, value: Any) -> None:
        own = name.startswith("_") or name == "training" or not hasattr(self._inner, name)
        (super() if own else self._inner).__setattr__(name, value)

    def __repr__(self) -> str:
        return f"autobatch({self._function!r})"

    def _run(
        self,
        examples: list[tuple[Any, ...]],
        kwargs: dict[str, Any],
        observer: Observer | None = None,
        max_rows: int | None = None,
        scratch: dict[Any, Any] | None = None,
    ) -> Any:
        directory = Directory(self._function)
        setting = self._setting(directory)
        fuser = None if observer else self._fuser_for(directory)
        executor = Executor(
            len(examples), setting.device, max_rows or self._max_rows, observer, fuser
        )
        try:
            with with_scratch(scratch or {}):
                if any(isinstance(example[0], Weave) for example in examples):
                    weaves = self._weaves(examples, kwargs, setting)
                    return self._replay(weaves, directory, setting, executor)
                with closing(Recorder(directory, setting, executor, self._max_calls)) as recorder:
                    return self._record(recorder, examples, kwargs)
        except ChangedOutcome:
            forget_outcomes()
            raise

    def _run_schedule(self, schedule: Schedule) -> Any:
        directory, planned = Directory(self._function), schedule._plan()
        setting, fuser = self._setting(directory), self._fuser_for(directory)
        if not planned or planned.circumstances != circumstances(self, setting, bool(fuser)):
            return self._run(schedule._examples(), schedule._kwargs)
        with with_scratch({}):
            executor = Executor(len(schedule), setting.device, fuser=fuser)
            return run_planned(planned, directory, executor)

    def _setting(self, directory: Directory) -> Setting:
        return directory.setting(self._device)

    def _fuser_for(self, directory: Directory) -> Fuser | None:
        if self._fuser and any(map(has_hooks, directory.modules())):
            self._fuser.warn("the model is not fused while its modules have hooks")
            return None
        return self._fuser

    def _replay(
        self, weaves: list[Weave], directory: Directory, setting: Setting, executor: Executor
    ) -> Any:
        signatures, calls, first_values = load(weaves, directory, setting, executor)
        executor.examples, results = len(first_values), Results(setting, self._forms, first_values)
        assemble = self._collect(results, results_of(weaves))
        return assemble(executor.run(signatures, calls, results.outputs, last=True))

    def _record(
        self, recorder: Recorder, examples: list[tuple[Any, ...]], kwargs: dict[str, Any]
    ) -> Any:
        owners, returned = recorder.run(
            lambda i: self._function(*examples[i], **kwargs),
            range(len(examples)),
            self._max_examples,
        )
        results = Results(recorder.setting, self._forms, np.zeros(len(examples), np.int64), owners)
        assemble = self._collect(results, returned)
        del returned  # so that only values that the user keeps stay readable
        return assemble(recorder.finish(results.outputs))

    def _collect(self, results: Results, returned: Sequence[Any]) -> Assemble:
        return results.stacked(returned) if self._stack else results.separate(returned)

    def _weaves(
        self, examples: list[tuple[Any, ...]], kwargs: dict[str, Any], setting: Setting
    ) -> list[Weave]:
        """A weave for each example, with the dtypes of this batch."""
        if kwargs or len(examples[0]) > 1:
            raise TypeError("a weave holds all its arguments already; give them to model.weave")
        precision = Precision(setting.dtype, current_mode().autocast)
        weaves = []
        for index, (weave,) in enumerate(examples):
            if not isinstance(weave, Weave):
                make = partial(weaving.weave, function=partial(self._function, weave))
                weave = self._weave(index, len(examples), make)
            elif weave._precision != precision:
                if precision not in weave._converted:
                    make = partial(weaving.convert, old=weave)
                    weave._converted[precision] = self._weave(index, len(examples), make)
                weave = weave._converted[precision]
            weaves.append(weave)
        return weaves

    def _weave(self, index: int, total: int, make: Callable[[Recorder], Weave]) -> Weave:
        with self._weaver(total) as recorder:
            weave: Weave = recorder.run(lambda _: make(recorder), [index])[1][0]
            return weave

    def _weaver(self, total: int | None, directory: Directory | None = None) -> closing[Recorder]:
        directory = directory or Directory(self._function)
        setting = self._setting(directory)
        executor = Executor(total, setting.device)
        return closing(Recorder(directory, setting, executor, self._max_calls, weaving=True))


def apart() -> AbstractContextManager[None]:
    """A batch inside another's example runs by itself, on real tensors."""
    return context.recorder.aside(None) if context.recorder else nullcontext()


def batch_of(
    args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[tuple[Any, ...]], dict[str, Any]]:
    """The positional arguments of each example, and the keywords of all."""
    if not (args and isinstance(args[0], Schedule)):
        return _examples_of(args), kwargs
    if len(args) > 1 or kwargs:
        raise TypeError("a schedule holds all its arguments already; give them to model.collate")
    return args[0]._examples(), args[0]._kwargs


def _examples_of(args: Sequence[Iterable[Any]]) -> list[tuple[Any, ...]]:
    if not args:
        raise TypeError("the model needs a batch: a positional argument with one item per example")
    for position, arg in enumerate(args):
        iterable = hasattr(arg, "__iter__") or hasattr(arg, "__getitem__")
        if isinstance(arg, Mapping | str | bytes) or not iterable:
            raise TypeError(
                f"argument {position} must hold one item per example, but it is a "
                f"{type(arg).__name__}. Put one example in a list; pass what all share by keyword."
            )
    columns = [list(settle(arg)) for arg in args]
    if len(set(map(len, columns))) > 1:
        raise ValueError(
            f"the arguments have different numbers of examples: {[*map(len, columns)]}"
        )
    return list(zip(*columns, strict=True))


def autobatch(
    f: Callable[..., Any],
    *,
    stack: bool = True,
    fuse: bool = False,
    max_rows: int | None = None,
    max_examples: int | None = None,
    max_calls: int | None = MAX_CALLS,
    device: torch.device | str | None = None,
) -> Autobatch:
    """Turn a module, function or method for one example into a module for a batch of them.

    The result maps `f` over its positional arguments, as `map` does, and runs the calls that the
    examples make as a few batched steps. Keyword arguments go to every example whole.

    Args:
        f: The model for one example. It, or a method's owner, becomes `.module`.
        stack: Stack the results by example, with lists as `Ragged`. If false, give a plain list.
        fuse: Compile each operation with PyTorch's compiler, which takes seconds the first time.
        max_rows: The most calls in one step.
        max_examples: The most examples in progress. The next starts when one finishes.
        max_calls: The most calls by one example, which stops one that never ends.
        device: Where values go. By default, where the parameters are.

    >>> import treefold as td
    >>> add = td.batched(torch.add)
    >>> def total(tree):
    ...     return add(total(tree[0]), total(tree[1])) if isinstance(tree, tuple) else tree
    >>> td.autobatch(total)([(1, (2, 3)), (4, 5), 6])
    tensor([6, 9, 6])
    """
    if not callable(f) or isinstance(f, type):
        raise TypeError(
            f"td.autobatch needs a module instance, a function or a method, not {f!r:.80}"
        )
    return Autobatch(f, stack, fuse, max_rows, max_examples, max_calls, device)
