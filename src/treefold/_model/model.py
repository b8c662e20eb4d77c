"""`autobatch`: a module over a batch of examples, from a function of one.

A batch is raw examples, which are recorded now; weaves, which are merged; or a `Schedule`, which is
planned already. All three end in an `Executor`, whose tensors `Results` puts together.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from treefold._fuse.fuser import Fuser
from treefold._ir.outcome import ChangedOutcome
from treefold._ir.signature import RowType
from treefold._ir.values import Setting, materialise
from treefold._model.collation import Collator, Planned, Schedule
from treefold._model.results import Assemble, Results
from treefold._ops.context import switched
from treefold._ops.memory import forget_outcomes
from treefold._ops.namespace import NameCache, Namespace
from treefold._ops.target import unmarked
from treefold._ops.wrapper import Wrapper
from treefold._plan.layout import Layout
from treefold._plan.planner import make_plan
from treefold._record.recorder import Recorder, apart
from treefold._run.executor import Executor, Observer
from treefold._torch.internals import has_hooks
from treefold._torch.mode import current_mode
from treefold._weave.conversion import convert
from treefold._weave.weave import Merged, Precision, Weave, merge_weaves
from treefold._weave.weaving import weave_batch, weave_one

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
        owner = getattr(unmarked(function), "__self__", None)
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
        with apart(), self._weaver(1) as recorder:
            return weave_one(recorder, partial(self._function, *args, **kwargs))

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
        namespace = self._namespace()
        setting = self._setting(namespace)
        fuser = None if observer else self._fuser_for(namespace)
        executor = Executor(
            len(examples), setting.device, max_rows or self._max_rows, observer, fuser
        )
        try:
            with switched(scratch=scratch or {}):
                if any(isinstance(example[0], Weave) for example in examples):
                    weaves = self._weaves(examples, kwargs, setting)
                    return self._replay(merge_weaves(weaves, namespace, setting), setting, executor)
                with Recorder(namespace, setting, executor, self._max_calls) as recorder:
                    return self._record(recorder, examples, kwargs)
        except ChangedOutcome:
            forget_outcomes()
            raise

    def _record(
        self, recorder: Recorder, examples: list[tuple[Any, ...]], kwargs: dict[str, Any]
    ) -> Any:
        function, count = self._function, len(examples)
        returned = recorder.run(
            lambda i: function(*examples[i], **kwargs), range(count), self._max_examples
        )
        first_values = np.zeros(count, np.int64)
        results = Results(recorder.setting, self._forms, first_values, recorder.examples)
        assemble = self._collect(results, returned)
        del returned  # so that only values that the user keeps stay readable
        return assemble(recorder.finish(results.outputs))

    def _replay(self, merged: Merged, setting: Setting, executor: Executor) -> Any:
        executor.examples = len(merged.results)
        results = Results(setting, self._forms, merged.first_values)
        assemble = self._collect(results, merged.results)
        for constants in merged.constants:
            executor.load(*constants)
        return assemble(executor.run(merged.signatures, merged.calls, results.outputs, last=True))

    def _prepare(self, items: list[Any], kwargs: dict[str, Any]) -> tuple[list[Weave], Any]:
        """For `collate`: weaves of the items, and a plan of them unless they look weights up."""
        namespace = self._namespace()
        if (setting := self._setting(namespace)).device.type != "cpu":
            raise NotImplementedError("only a batch for the CPU is prepared ahead")
        if any(isinstance(item, Weave) for item in items):
            weaves = self._weaves([(item,) for item in items], kwargs, setting)
        else:
            function = partial(self._function, **kwargs)
            with self._weaver(len(items)) as recorder:
                weaves = [weave_batch(recorder, function, items)]
        if any(weave._weights or weave._flags for weave in weaves):
            return weaves, None
        merged, layout = merge_weaves(weaves, namespace, setting), Layout(bool(self._fuser))
        results = Results(setting, dict(self._forms), merged.first_values)
        assemble = self._collect(results, merged.results)
        for values, rows in merged.constants:
            layout.add_constants(RowType.of_rows(rows), values)
        plan = make_plan(layout, merged.signatures, merged.calls, results.outputs, self._max_rows)
        circumstances = self._circumstances(setting, self._fuser)
        return weaves, Planned(circumstances, merged.names, merged.constants, plan, assemble)

    def _run_schedule(self, schedule: Schedule) -> Any:
        namespace, planned = self._namespace(), schedule._plan()
        setting, fuser = self._setting(namespace), self._fuser_for(namespace)
        if not planned or planned.circumstances != self._circumstances(setting, fuser):
            return self._run(schedule._examples(), schedule._kwargs)
        with switched(scratch={}):
            return planned.run(namespace, Executor(len(schedule), setting.device, fuser=fuser))

    def _circumstances(self, setting: Setting, fuser: Fuser | None) -> Any:
        return setting, current_mode().autocast, bool(fuser), self._max_rows, self._stack

    def _namespace(self) -> Namespace:
        return Namespace(self._function, vars(self).setdefault("_names", NameCache()))

    def _setting(self, namespace: Namespace) -> Setting:
        return namespace.setting(self._device)

    def _fuser_for(self, namespace: Namespace) -> Fuser | None:
        if self._fuser and any(map(has_hooks, namespace.modules())):
            self._fuser.warn("the model is not fused while its modules have hooks")
            return None
        return self._fuser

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
                with self._weaver(len(examples)) as recorder:
                    weave = weave_one(recorder, partial(self._function, weave), index)
            elif weave._precision != precision:
                if precision not in weave._converted:
                    with self._weaver(len(examples)) as recorder:
                        weave._converted[precision] = convert(recorder, weave, index)
                weave = weave._converted[precision]
            weaves.append(weave)
        return weaves

    def _weaver(self, total: int | None) -> Recorder:
        """A recorder that runs nothing. `total` is the number of examples, for errors."""
        namespace = self._namespace()
        setting = self._setting(namespace)
        executor = Executor(total, setting.device)
        return Recorder(namespace, setting, executor, self._max_calls, weaving=True)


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
    columns = [list(materialise(arg)) for arg in args]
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
