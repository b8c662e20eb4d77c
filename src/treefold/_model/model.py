"""`autobatch`: a module over a batch of examples, from a function of one.

A batch is raw examples, which are recorded now; weaves, which are merged; or a `Schedule`, which is
planned already. All three end in an `Executor`, whose tensors `Results` puts together.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from treefold._compile.fuser import Fuser
from treefold._device.transfers import exact
from treefold._eager.recorder import Recorder, apart
from treefold._ir.containers import leaves
from treefold._ir.outcome import ChangedOutcome, StaleOperation
from treefold._ir.values import Setting
from treefold._journal import PLANNING, phase
from treefold._model.collation import Collator, Planned, Schedule
from treefold._model.driver import Collect, Driver
from treefold._model.examples import Each, arguments_of, batch_of, for_example, has_weaves
from treefold._model.results import Assemble, Results
from treefold._model.rounds import Rounds
from treefold._model.scheduler import Scheduler
from treefold._model.server import Server
from treefold._model.stale import out_of_date, unwoven
from treefold._model.stream import Invocations, stream
from treefold._model.unbatched import Experience, Trial
from treefold._model.whole import run_whole
from treefold._ops.context import context, switched
from treefold._ops.memory import forget_outcomes
from treefold._ops.namespace import NameCache, Namespace
from treefold._ops.target import Marked, unmarked
from treefold._ops.wrapper import Wrapper
from treefold._pause.isolation import Isolation
from treefold._pause.sharing import Sharing
from treefold._plan.layout import Layout
from treefold._plan.planner import make_plan
from treefold._record.advice import warn_once
from treefold._record.thread_state import restoring
from treefold._run.executor import Executor, Observer, as_list, type_of_column
from treefold._state.reach import Wraps
from treefold._torch.host import HOST
from treefold._torch.internals import (
    has_hooks,
    is_rebuilt_by_ddp,
    may_be_checkpointed,
    outside_dynamo,
)
from treefold._torch.mode import current_mode
from treefold._weave.conversion import convert
from treefold._weave.reads import first_change
from treefold._weave.weave import Invocation, Precision, Weave, merge_weaves, why_out_of_date
from treefold._weave.weaving import weave_batch, weave_one

MAX_CALLS = 2_000_000
_REBUILT = (
    "DistributedDataParallel with device_ids copies every list, tuple and dict of a batch, which "
    "is slow and loses their classes and sharing. Leave out device_ids, or give it "
    "td.each(examples) or what model.collate returns."
)


class Autobatch(Wraps, Wrapper):
    """What `autobatch` returns: a module with the weights and `state_dict` keys of `.module`.

    Examples:
        >>> model = td.autobatch(td.traced(lambda x: x.sum()))
        >>> model([torch.ones(2), torch.ones(5)])
        tensor([2., 5.])
    """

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
        """Run a batch. An example's exception gets its place as `example_index`.

        Args:
            *args: For each argument of the function, an item for each example. Or else a list of
                weaves, or a `Schedule`.
            **kwargs: Go to every example whole, unless they come from `each`.

        Returns:
            The results, stacked item by item, with lists as `Ragged`.

        Raises:
            ValueError: If the arguments differ in length, or the results cannot be stacked.
        """
        return outside_dynamo(
            partial(restoring, partial(self._forward, args, kwargs), self._forget)
        )

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with apart():
            if len(args) == 1 and not kwargs and isinstance(args[0], Schedule):
                return self._run_schedule(args[0])
            if is_rebuilt_by_ddp(self) and _is_nested(args, 4):
                warnings.warn(_REBUILT, stacklevel=2)
            return self._run(*batch_of(args, kwargs))

    @property
    def collate(self) -> Collator:
        """A `DataLoader`'s `collate_fn`, which records and schedules the batch in its worker."""
        return Collator(self)

    def weave(self, *args: Any, **kwargs: Any) -> Weave:
        """Record one example's calls, so that later batches need not run its Python again.

        Args:
            *args: The example's arguments.
            **kwargs: Its keyword arguments.

        Returns:
            A `Weave`, to give to the model in place of the example.

        Raises:
            RuntimeError: If the example reads a computed value or draws random numbers.
        """

        def weave() -> Weave:
            with apart():
                return weave_one(
                    partial(self._weaver, 1), self._namespace(), Invocation(args, kwargs)
                )

        return restoring(weave, self._forget)

    def stream(
        self,
        examples: Iterable[Any],
        *,
        max_examples: int = 64,
        ordered: bool = True,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> Generator[Any, None, None]:
        """Give each example's result, without gradients. A new example starts as one finishes.

        Args:
            examples: Any iterable of examples or weaves, an endless one too.
            max_examples: The most examples in progress.
            ordered: If false, give `(index, result)` as each is done.
            return_exceptions: Give a failed example's exception in its place, and go on.
            **kwargs: Go to every example.

        Returns:
            A generator. Closing it, or dropping it, unwinds the examples in progress.

        Raises:
            Exception: That of an example or of the iterable, after the results that come before it.

        Examples:
            >>> import itertools
            >>> model = td.autobatch(td.batched(lambda x: x * x))
            >>> list(itertools.islice(model.stream(itertools.count()), 3))
            [tensor(0), tensor(1), tensor(4)]
        """
        scheduler = Scheduler(self, max_examples, in_order=ordered)
        return stream(scheduler, Invocations(examples, kwargs), ordered, return_exceptions)

    def serve(self, *, max_examples: int = 64, max_queue: int = 1024) -> Server:
        """Run requests from threads or asyncio together, without gradients, on a thread of its own.

        Args:
            max_examples: The most requests in progress.
            max_queue: How many more may wait. Any further one is refused.

        Returns:
            A `Server`. Leaving its `with` block finishes the requests that it has accepted.

        Raises:
            ValueError: If a limit is out of range.

        Examples:
            >>> with td.autobatch(td.batched(lambda x: x * x)).serve() as server:
            ...     server.submit(3).result()
            tensor(9)
        """
        return Server(Scheduler(self, max_examples), max_queue)

    def __setattr__(self, name: str, value: Any) -> None:
        own = (
            name.startswith("_")
            or name in ("training", "forward")
            or not hasattr(self._inner, name)
        )
        (super() if own else self._inner).__setattr__(name, value)

    def __repr__(self) -> str:
        return f"autobatch({self._function!r})"

    def _wrapped(self) -> list[object]:
        return [self._function]

    def _run(
        self,
        examples: list[tuple[Any, ...]],
        kwargs: dict[str, Any],
        observer: Observer | None = None,
        max_rows: int | None = None,
        scratch: dict[Any, Any] | None = None,
    ) -> Any:
        namespace = self._namespace()
        setting = self._setting(namespace, examples)
        fuser = None if observer else self._fuser_for(namespace, setting)
        # What earlier batches taught must not send a checkpoint's two runs different ways.
        may_adapt = not (observer or max_rows or may_be_checkpointed())
        if examples and may_adapt and self._is_one_call():
            target = self._function._target  # type: ignore[attr-defined]
            result = run_whole(target, namespace, setting, examples, kwargs, fuser)
            if result is not NotImplemented:
                return result
        rows = max_rows or self._max_rows
        new_executor = partial(Executor, len(examples), setting.device, rows, observer, fuser)
        function = for_example(self._function, examples, kwargs)
        arguments: Callable[[int], Iterable[object]] = partial(arguments_of, examples, kwargs)
        try:
            with switched(scratch=scratch or {}):
                if has_weaves(examples):
                    if kwargs or not (causes := out_of_date(examples, namespace)):
                        try:
                            return self._merge(examples, kwargs, namespace, setting, new_executor())
                        except StaleOperation as error:
                            causes = {0: str(error)}
                    calls = unwoven(examples, causes, namespace)
                    function, arguments = partial(self._call, calls), calls.__getitem__
                driver = self._driver(function, arguments, len(examples), setting, new_executor)
                if may_be_checkpointed():
                    driver.sharing = Sharing(self._function)
                trial = self._trial(namespace, setting, examples) if may_adapt else None
                return self._drive(driver, trial, namespace)
        except ChangedOutcome:
            self._forget_outcomes()
            raise

    def _driver(
        self,
        function: Callable[[int], Any],
        arguments: Callable[[int], Iterable[object]],
        count: int,
        setting: Setting,
        new_executor: Callable[[], Executor],
    ) -> Driver:
        def new_recorder(isolation: Isolation) -> Recorder:
            namespace = self._namespace()
            return Recorder(namespace, setting, new_executor(), self._max_calls, isolation)

        parts = self._collect, self._forms, setting, new_recorder, self._sharing()
        return Driver(function, arguments, count, *parts, self._max_examples, self._max_calls)

    def _drive(self, driver: Driver, trial: Trial | None, namespace: Namespace) -> Any:
        if trial and trial.is_loop:
            result = driver.run_as_loop()
            trial.note_draws()
            return result
        result = driver.run()
        if trial and driver.recorder and (advice := trial.note(driver.recorder)):
            warn_once(namespace.cache, range(driver.count), lambda: advice)
        return result

    def _call(self, calls: Sequence[Invocation], index: int) -> Any:
        return self._function(*calls[index].args, **calls[index].kwargs)

    def _run_alone(self, call: Invocation) -> Any:
        """For a scheduler, the result of one example that must not overlap with others."""
        setting = self._setting(self._namespace(), [call.args])
        new_executor = partial(Executor, None, setting.device)
        driver = self._driver(partial(self._call, [call]), lambda _: call, 1, setting, new_executor)
        driver.collect = self._separate
        return driver.run_as_loop()[0]

    def _sharing(self) -> Sharing:
        namespace = self._namespace()
        flags, known = tuple(x.training for x in namespace.modules()), namespace.cache.sharing
        sharing: Sharing = known.get(flags) or known.setdefault(flags, Sharing(self._function))
        return sharing

    def _forget(self) -> None:
        vars(self).pop("_names", None)

    def _forget_outcomes(self) -> None:
        forget_outcomes()
        self._namespace().cache.probes.clear()

    def _merge(
        self,
        examples: list[tuple[Any, ...]],
        kwargs: dict[str, Any],
        namespace: Namespace,
        setting: Setting,
        executor: Executor,
        collect: Collect | None = None,
    ) -> Any:
        weaves = self._weaves(examples, kwargs, setting)
        with phase(PLANNING):
            merged = merge_weaves(weaves, namespace, setting)
        executor.examples = len(merged.results)
        results = Results(setting, self._forms, merged.first_values, maker=merged.maker)
        assemble = (collect or self._collect)(results, merged.results)
        for constants in merged.constants:
            executor.load(*constants)
        executor.extras = results.extras
        return assemble(executor.run(merged.signatures, merged.calls, results.outputs, last=True))

    def _trial(self, namespace: Namespace, setting: Setting, examples: list[Any]) -> Trial | None:
        """None unless a loop could do. It counts more calls than a tape, so needs a high limit."""
        is_limited = (self._max_calls or MAX_CALLS) < MAX_CALLS
        if is_limited or self._device or not _is_on_host(setting) or has_weaves(examples):
            return None
        experiences = vars(self).setdefault("_experiences", defaultdict(Experience))
        return Trial(experiences[tuple(x.training for x in namespace.modules())], len(examples))

    def _is_one_call(self) -> bool:
        is_traced = isinstance(self._function, Marked) and self._function._target.traced
        return is_traced and self._stack and bool(self._forms) and not self._max_rows

    def _rounds(self, examples: Sequence[Any], isolation: Isolation) -> Rounds:
        """For a scheduler, a recorder that examples join and leave."""
        setting = self._setting(namespace := self._namespace(), examples)
        fuser = self._fuser_for(namespace, setting)
        executor = Executor(None, setting.device, self._max_rows, fuser=fuser)
        return Rounds(namespace, setting, executor, self._max_calls, isolation)

    def _run_weaves(self, examples: list[tuple[Any, ...]], kwargs: dict[str, Any]) -> Any:
        """For a scheduler, a result for each."""
        setting = self._setting(namespace := self._namespace())
        fuser = self._fuser_for(namespace, setting)
        executor = Executor(None, setting.device, self._max_rows, fuser=fuser)
        return self._merge(examples, kwargs, namespace, setting, executor, self._separate)

    def _prepare(self, items: list[Any], kwargs: dict[str, Any]) -> tuple[list[Weave], Any]:
        """For `collate`: weaves of the items, and a plan of them unless they look weights up."""
        namespace = self._namespace()
        setting = self._setting(namespace)
        if any(type(x) is Each for x in kwargs.values()):
            raise NotImplementedError("only keywords that all examples share are prepared ahead")
        if any(isinstance(item, Weave) for item in items):
            weaves = self._weaves([(item,) for item in items], kwargs, setting)
            if why_out_of_date(weaves, namespace):
                raise RuntimeError("the model has changed since these weaves were made")
        else:
            function = partial(self._function, **kwargs)
            with self._weaver(len(items)) as recorder:
                weaves = [weave_batch(recorder, function, items)]
        if any(weave._weights or weave._flags for weave in weaves):
            return weaves, None
        is_fused = bool(self._fuser) and _is_on_host(setting) and not context.is_host_copy
        merged, layout = merge_weaves(weaves, namespace, setting), Layout(is_fused)
        if not all(x.is_cpu for _, rows, _ in merged.constants for x in as_list(rows)):
            return weaves, None
        results = Results(setting, dict(self._forms), merged.first_values, maker=merged.maker)
        assemble = self._collect(results, merged.results)
        for values, rows, device in merged.constants:
            layout.add_constants(type_of_column(rows, device), values)
        plan = make_plan(layout, merged.signatures, merged.calls, results.outputs, self._max_rows)
        circumstances = self._circumstances(setting, is_fused)
        used = list(dict.fromkeys(kind.signature for kind in plan.kinds))
        plan = plan._replace(
            kinds=[x._replace(signature=used.index(x.signature)) for x in plan.kinds]
        )
        names = [merged.names[number] for number in used]
        return weaves, Planned(
            circumstances, names, merged.constants, results.extras, plan, assemble
        )

    def _run_schedule(self, schedule: Schedule) -> Any:
        namespace = self._namespace()
        if any(first_change(reads, namespace) is not None for reads in schedule._reads):
            schedule._fall_back()
        planned = schedule._plan()
        setting = self._setting(namespace)
        fuser = self._fuser_for(namespace, setting)
        if planned and planned.circumstances == self._circumstances(setting, bool(fuser)):
            executor = Executor(len(schedule), setting.device, fuser=fuser)
            try:
                with switched(scratch={}):
                    result = planned.run(namespace, setting, executor, schedule._parcel)
                if result is not NotImplemented:
                    return result
            except StaleOperation:
                schedule._fall_back()
        return self._run(*batch_of([schedule], {}))

    def _circumstances(self, setting: Setting, is_fused: bool) -> Any:
        return setting[1:], current_mode().autocast, is_fused, self._max_rows, self._stack

    def _namespace(self) -> Namespace:
        return Namespace(self._function, vars(self).setdefault("_names", NameCache()))

    def _setting(self, namespace: Namespace, examples: Sequence[Any] = ()) -> Setting:
        """Home is the first device of the weights that is not the host, or else of the data."""
        namespace.cache.note_modules(namespace.all_modules)
        devices = namespace.devices()
        given = devices or [x.device for x in leaves(examples[:1]) if isinstance(x, Tensor)]
        home = exact(self._device) if self._device else next((x for x in given if x != HOST), None)
        setting = namespace.setting(home)
        return setting._replace(is_spread=any(x != setting.device for x in devices))

    def _fuser_for(self, namespace: Namespace, setting: Setting) -> Fuser | None:
        if self._fuser and not _is_on_host(setting):
            self._fuser.warn("only a model on the CPU is fused")
            return None
        if self._fuser and any(map(has_hooks, namespace.modules())):
            self._fuser.warn("the model is not fused while its modules have hooks")
            return None
        return self._fuser

    def _collect(self, results: Results, returned: Sequence[Any]) -> Assemble:
        return (self._stacked if self._stack else self._separate)(results, returned)

    def _stacked(self, results: Results, returned: Sequence[Any]) -> Assemble:
        return results.stacked(returned)

    def _separate(self, results: Results, returned: Sequence[Any]) -> Assemble:
        return results.separate(returned)

    def _weaves(
        self, examples: list[tuple[Any, ...]], kwargs: dict[str, Any], setting: Setting
    ) -> list[Weave]:
        """A weave for each example, with the dtypes of this batch."""
        if kwargs or max(map(len, examples)) > 1:
            raise TypeError("a weave holds all its arguments already; give them to model.weave")
        precision = Precision(setting.dtype, current_mode().autocast)
        weaves = []
        for index, (weave,) in enumerate(examples):
            if not isinstance(weave, Weave):
                weaver, call = partial(self._weaver, len(examples)), Invocation((weave,), {})
                if (weave := weave_one(weaver, self._namespace(), call, index))._obstacle:
                    raise ValueError(f"an example cannot run among weaves: {weave._obstacle}")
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
        return Recorder(namespace, setting, executor, self._max_calls)


def _is_nested(x: Any, depth: int) -> bool:
    if not depth or not isinstance(x, list | tuple | dict):
        return not depth
    return any(_is_nested(y, depth - 1) for y in (x.values() if isinstance(x, dict) else x))


def _is_on_host(setting: Setting) -> bool:
    return setting.device == HOST and not setting.is_spread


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
    examples make as a few batched steps. Keyword arguments go to every example whole, unless
    they come from `each`.

    Args:
        f: The model for one example. It, or a method's owner, becomes `.module`.
        stack: Stack the results by example, with lists as `Ragged`. If false, give a plain list.
        fuse: Compile the operations to C++, which takes a few seconds once for each machine.
        max_rows: The most calls in one step.
        max_examples: The most examples in progress. The next starts when one finishes.
        max_calls: The most calls by one example, which stops one that never ends.
        device: Where values go. By default, where the weights are, or else the examples.

    Returns:
        An `Autobatch` module. Its results are stacked along a new first axis, in order.

    Raises:
        TypeError: If `f` is a class, or is not callable.
        ValueError: If a limit is not a positive integer or None.

    Examples:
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
