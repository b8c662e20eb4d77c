"""Run an operation once, to learn what it reads and whether it does more than return a value.

Only the Python of an operation without effects may be skipped, or run once for many calls. A
profile hook shows each piece of code before it starts, so all that the code may change is saved in
time. The run is stopped before anything that could not be undone, and the rest is undone after it.
"""

import sys
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import lru_cache, reduce
from itertools import takewhile
from traceback import walk_stack
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from treefold._device.generators import private_generators
from treefold._ir.reason import Cause, Reason
from treefold._state.code import (
    PURE,
    SETS_GENERATOR,
    assigns,
    computes_names,
    imports,
    is_between_threads,
    is_framework,
    is_installed,
    is_standard,
    names_in,
    objects_named,
    package_of,
    words,
)
from treefold._state.dry_run import DryRun
from treefold._state.own_graph import OwnGraph
from treefold._state.places import Contents, Numbers
from treefold._state.reach import Reach
from treefold._state.snapshot import Change, OtherThreads, Snapshot
from treefold._state.usage import Purpose
from treefold._torch.calls import Func, Kwargs, tensors_among
from treefold._torch.facts import facts
from treefold._torch.frames import last_argument, profiled, users_line
from treefold._torch.internals import shares_memory, watching_operators, without_function_modes

Result = TypeVar("Result")

_HIDE_STATE = words("hashlib sha2 sha256 md5 zlib")  # in objects that no snapshot opens
IMPURE = words("print input open breakpoint start_new_thread start_joinable_thread setprofile exit")
_ACTS_IN_BACKWARD = frozenset(["backward", "register_hook", "retain_grad"])

_READ_FILES = np.fromfile, torch.from_file
_INDEXING = frozenset([Tensor.__getitem__, Tensor.__setitem__, Tensor.select, Tensor.narrow])
_FUNCTIONS = type(torch.autograd.Function)
_NOT_COPIED = torch.nn.Module, FunctionType
_DRY_RUNS_OWN = frozenset([DryRun.protect.__code__, DryRun.restore.__code__])


class Observed(NamedTuple, Generic[Result]):
    result: Result | None
    """What the function returned, or None if the run was stopped."""
    effect: str
    """A description of its first side effect, such as "changes 'calls'", or ""."""
    changes: Sequence[Change]
    """What it changed in the snapshot, all of which has been undone."""
    torch_calls: int


class Refused(BaseException):
    """Code cannot be traced, whichever call is tried. The code's own `except` does not see this."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


class Limits(NamedTuple):
    """How much a run may do before it is refused, since its trace would not repay the making."""

    reads: int = sys.maxsize
    torch_calls: int = sys.maxsize
    idle_calls: int = sys.maxsize
    """Calls of other functions, in a row."""
    reads_in_loop: int = sys.maxsize
    """Reads at one place in the code, which make each number of turns another trace."""
    indexing_in_loop: int = sys.maxsize
    """The same for indexing, for each turn of which a trace would copy the whole tensor."""
    work_before_read: int = sys.maxsize
    """Multiplications by weights that a read may wait for, since a tape would make them twice."""
    recursion: bool = True
    """Whether the user's code may call itself, so that each tree would need its own trace."""
    attributes: frozenset[str] = frozenset()
    """The names of attributes that no code may use."""


class _Stop(BaseException):
    """Ends the run. It is no `Exception`, so that the user's code does not catch it."""


def observe(
    run: Callable[[], Result],
    snapshot: Snapshot,
    *,
    shared: Sequence[Tensor] = (),
    arguments: Iterable[object] = (),
    is_for_one: bool,
    may_stop: bool = True,
    limits: Limits = Limits(),  # noqa: B008
) -> Observed[Result]:
    """Call a function to find its side effects, and add all that it reads to the snapshot.

    It must not write to the `shared` tensors or change the `arguments`. `is_for_one` means that it
    is code for one example, which is to be traced. Without `may_stop` it runs on past an effect.
    """
    # A context variable that had no value cannot be put back, so the run gets a copy of them all.
    return copy_context().run(
        _observe, run, snapshot, shared, arguments, is_for_one, may_stop, limits
    )


def _observe(
    run: Callable[[], Result],
    snapshot: Snapshot,
    shared: Sequence[Tensor],
    arguments: Iterable[object],
    is_for_one: bool,
    may_stop: bool,
    limits: Limits,
) -> Observed[Result]:
    given = Snapshot(Reach(Purpose.ARGUMENTS, [snapshot.reach.found]))
    given.add(arguments)
    watch, result = _EffectDetector(snapshot, shared, is_for_one, may_stop, limits), None
    others = OtherThreads()
    try:
        with suppress(_Stop), watch, watching_operators(watch), profiled(watch.on_event):
            result = run()
    except Exception:
        if not watch.effect:  # otherwise the error came from stopping the run
            raise
    finally:
        changes = snapshot.changes()
        own = [x for x in changes if watch.may_have_made(x) or not others.may_have_made([x])]
        snapshot.undo([x for x in own if snapshot.can_undo([x])])
    effects = [
        watch.effect,
        *(f"changes {snapshot.name(change)!r}" for change in changes[:1]),
        *("changes an argument" for x in given.changes() if type(x.place) is not Numbers),
        snapshot.reach.unwatched and f"uses {snapshot.reach.unwatched}",
        _hands_back(result, given, snapshot) if is_for_one else "",
    ]
    return Observed(result, next(filter(None, effects), ""), changes, watch.torch_calls)


def _hands_back(result: object, *before: Snapshot) -> str:
    """Describe the effect of returning a mutable container that existed before, or return "".

    A recorded call would return a copy, which the example's later changes would not reach.
    """
    returned = Reach(Purpose.ARGUMENTS, [x.reach.found for x in before])
    with without_function_modes():
        returned.add([result])
    mutable = {id(x.holder) for y in before for x in y.reach.places if type(x) is Contents}
    is_own = any(id(x) in mutable or hasattr(type(x), "__dataclass_fields__") for x in returned.met)
    return "returns a container that it did not make" if is_own else ""


class _EffectDetector(TorchFunctionMode):
    """Looks for side effects in each call of Python, C, a torch function or an ATen operator."""

    def __init__(
        self,
        snapshot: Snapshot,
        shared: Sequence[Tensor],
        is_for_one: bool,
        may_stop: bool,
        limits: Limits,
    ) -> None:
        self._limits, self._reads, self._idle, self.torch_calls = limits, 0, 0, 0
        self._snapshot, self._shared = snapshot, shared
        self._is_for_one, self._may_stop = is_for_one, may_stop
        self._passed: set[CodeType] = set()
        self._import: FrameType | None = None
        self._is_in_kernel, self._generators = False, private_generators()
        self._work = WeakTensorKeyDictionary()  # the multiplications that lead to each tensor
        self._visits, self.effect = Counter[Hashable](), ""
        self._own, self._dtype = OwnGraph(), torch.get_default_dtype()

    def _stop(self, effect: str) -> None:
        self.effect = self.effect or f"{effect} at {users_line()}"
        # A lazy module that is stopped halfway would keep weights without numbers.
        if self._may_stop and not (self._generators and self._generators.is_initialising()):
            raise _Stop

    def may_have_made(self, change: Change) -> bool:
        """Tell whether the code that has run could have made this change."""
        name = change.place.key
        return not name or any(assigns(code, name) for code in self._passed)

    def on_event(self, frame: FrameType, event: str, function: object) -> None:
        if self._is_in_kernel:
            return
        if self._import is not None:  # an import happens only once, so it is no effect
            self._import = None if event == "return" and frame is self._import else self._import
            return
        if _is_users(frame.f_globals.get("__name__")):
            self._idle += 1
            if self._idle > 2 * self._limits.idle_calls:  # each has an event for its end too
                self._refuse("spends most of its time in Python", Cause.LITTLE_WORK)
            if event == "call" and not self._limits.recursion and self._is_recursive(frame):
                self._refuse("calls itself", Cause.MANY_KINDS)
        if event == "call":
            if frame.f_code is Tensor.__hash__.__code__:
                self._before_identity(frame.f_back)
            if frame.f_code not in self._passed:
                self._before_code(frame)
        elif event == "c_call" and type(function) is BuiltinFunctionType:
            self._before_c(frame, function)

    def _refuse(self, what: str, cause: Cause) -> None:
        if not (self._generators and self._generators.is_initialising()):
            self.effect = self.effect or what  # a finalizer would swallow the signal
            raise Refused(Reason(cause, what, users_line()))

    def _is_recursive(self, frame: FrameType) -> bool:
        """Tell whether the user's function is running already, for the same module if for any."""
        home, code, outer = str(frame.f_globals.get("__name__")), frame.f_code, frame.f_back
        if code not in self._passed or is_installed(home):
            return False
        while outer and outer.f_code is not observe.__code__:
            if outer.f_code is code and _module_in(outer) is _module_in(frame):
                return True
            outer = outer.f_back
        return False

    def _turns(self) -> int:
        """Count a visit to this place in the code. Each layer of a model is a place of its own."""
        frames = [
            x
            for x, _ in takewhile(
                lambda x: x[0].f_code is not observe.__code__, walk_stack(sys._getframe(1))
            )
        ]
        module = next((x for x in map(_module_in, frames) if x is not None), None)
        self._visits[place := (id(module), *[(id(x.f_code), x.f_lasti) for x in frames])] += 1
        return self._visits[place]

    def _before_identity(self, frame: FrameType | None) -> None:
        """Stop code that may look up an object by its identity, which a copy does not have."""
        if self._is_for_one and not _is_for_framework(frame):
            self._stop("uses an object's identity")

    def _before_code(self, frame: FrameType) -> None:
        home = frame.f_globals.get("__name__")
        if package_of(home) == "importlib":
            self._import = frame
        elif frame.f_code is torch.autograd.backward.__code__ and not self._is_for_one:
            self._stop("works on autograd's graph")
        elif not (is_standard(home) and _is_for_framework(frame)) and not _is_own_work(frame):
            if is_between_threads(home):
                self._stop("uses an object that is there for threads")
            self._passed.add(frame.f_code)
            self._snapshot.add_code(frame.f_code, frame.f_globals)
            if (assigned := self._limits.attributes) and _may_use(frame, assigned, self._snapshot):
                self._refuse("uses an attribute that examples assign", Cause.CHANGING_STATE)
            if name := _is_users(home) and _called_from_c(frame, self._snapshot):
                self._stop(f"may call {name}")
            if self._snapshot.reach.unwatched:
                self._stop(f"uses {self._snapshot.reach.unwatched},")
            if self._snapshot.reach.usage.seeds and self._may_stop:
                self._stop("may set a random generator")

    def _before_c(self, frame: FrameType, function: BuiltinFunctionType) -> None:
        owner, name = function.__self__, function.__name__
        if self._is_for_one and name == "apply" and isinstance(owner, _FUNCTIONS):
            self._refuse("applies an autograd.Function", Cause.EFFECT)
        if type(owner) is torch.Generator and (name in SETS_GENERATOR or name == "initial_seed"):
            if package_of(frame.f_globals.get("__name__")) != "treefold":
                self._stop("sets a random generator" if name in SETS_GENERATOR else "reads a seed")
            return
        if _reads_file(function, frame):
            self._stop("reads a file")
        if _is_for_framework(frame):
            return
        if function is id and not is_standard(frame.f_globals.get("__name__")):
            # The model's own modules and functions are never copied.
            x = last_argument(frame)
            if not (issubclass(type(x), _NOT_COPIED) and id(x) in self._snapshot.reach.found):
                self._before_identity(frame)
        kind: type = type(owner)
        if self._is_for_one and _serves_threads(kind):
            self._stop("uses an object that is there for threads")
        module, is_pure = home_in_c(function), is_pure_in_c(function)
        if package_of(module).lstrip("_") in _HIDE_STATE and type(owner) is not ModuleType:
            is_pure = id(owner) not in self._snapshot.reach.found
        if not is_pure:
            is_random = module == "_random"
            self._stop("draws random numbers with Python" if is_random else f"calls {name}")

    def __torch_function__(
        self, func: Func, types: object, args: Any = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if facts(func).works_on_graph and not self._may_work_on_graph(func, args, kwargs):
            self._stop("works on autograd's graph")
        if self._is_for_one and torch.get_default_dtype() is not self._dtype:
            self._stop("changes torch's default dtype")
        is_batch_norm = func in (F.batch_norm, torch.batch_norm)
        if is_batch_norm and kwargs.get("training", args[5:6] == (True,)):
            keeps_statistics = args[1 if func is F.batch_norm else 3] is not None
            if keeps_statistics or not self._is_for_one:
                self._stop("uses BatchNorm in training")
        self._idle, self._reads = 0, self._reads + facts(func).reads
        if self._reads > self._limits.reads:
            self._refuse(f"reads more than {self._limits.reads} values", Cause.READ)
        if facts(func).reads and self._turns() > self._limits.reads_in_loop:
            self._refuse("reads values in a loop", Cause.READ)
        if func in _INDEXING and self._turns() > self._limits.indexing_in_loop:
            self._refuse("indexes in a long loop", Cause.FIXED_SIZE)
        if self._is_for_one and facts(func).reads_all and args[0].dim():
            self._refuse("reads a tensor's values", Cause.READ)
        given = tensors_among((args, kwargs))
        work = max([self._work.get(x, 0) for x in given], default=0) if self._work else 0
        if facts(func).reads and work > self._limits.work_before_read:
            self._refuse("reads a value that it computes", Cause.READ)
        result = func(*args, **kwargs)
        self._own.note(result, given)
        for x in tensors_among(result):
            if total := work + _multiplications(func, given, x):
                self._work[x] = total
        self.torch_calls += isinstance(result, Tensor | tuple) and type(result) is not torch.Size
        if self.torch_calls > self._limits.torch_calls:
            self._refuse(f"makes more than {self._limits.torch_calls:,} torch calls", Cause.OTHER)
        return result

    def _may_work_on_graph(self, func: Func, args: Any, kwargs: Kwargs) -> bool:
        if self._is_for_one:
            return self._own.admits(func, args, kwargs)
        return not (func.__name__ in _ACTS_IN_BACKWARD or self._is_shared(args[:1]))

    def __torch_dispatch__(
        self, op: Any, types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if op._schema.is_mutable:
            given = zip(op._schema.arguments, args, strict=False)
            written = [x for spec, x in given if spec.alias_info and spec.alias_info.is_write]
            if self._is_shared([written, kwargs.get("out")]):
                self._stop("writes to a weight, a buffer or another tensor that calls share")
        # A device or a mode may have its kernels in Python. What they do is none of the caller's.
        before, self._is_in_kernel = self._is_in_kernel, op.namespace == "aten"
        try:
            return op(*args, **kwargs)
        finally:
            self._is_in_kernel = before

    def _is_shared(self, targets: object) -> bool:
        shared = [*self._shared, *self._snapshot.reach.tensors]
        with without_function_modes():
            return any(
                x.layout == y.layout == torch.strided and shares_memory(x, y)
                for x in tensors_among(targets)
                for y in shared
            )


def home_in_c(function: BuiltinFunctionType) -> str:
    """Return the name of the module that implements a function or a method in C."""
    if (owner := function.__self__) is None or type(owner) is ModuleType:
        return function.__module__
    kind = owner if isinstance(owner, type) else type(owner)
    # The owner of a function of pybind11's is only a record of it.
    return _defining_module(kind, function.__name__) or function.__module__ or "builtins"


def is_pure_in_c(function: BuiltinFunctionType) -> bool:
    """Tell whether a function in C is known to change nothing but its arguments."""
    package = package_of(module := home_in_c(function)).lstrip("_")
    return (package in PURE and function.__name__ not in IMPURE) or is_framework(module)


@lru_cache(maxsize=4096)
def _is_users(module: str | None) -> bool:
    return not (is_framework(module) or is_standard(module))


def _multiplications(func: Func, given: Sequence[Tensor], result: Tensor) -> int:
    """Estimate the multiplications by weights that one result of a torch call has taken."""
    if not facts(func).takes_weights or facts(func).checks_values or func is Tensor.__getitem__:
        return 0
    with without_function_modes():
        weights = [x for x in given if type(x) is torch.nn.Parameter and x.dim() > 1 and x.numel()]
        return sum(result.numel() * x.numel() // len(x) for x in weights)


def _module_in(frame: FrameType) -> object:
    """Return the module whose method a frame runs, if there is one."""
    first = frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
    return first if issubclass(type(first), torch.nn.Module) else None


def _is_for_framework(frame: FrameType | None) -> bool:
    """Tell whether a frame is torch's, NumPy's or treefold's, or a standard one they called."""
    while frame and not is_framework(home := frame.f_globals.get("__name__")):
        if not is_standard(home):
            return False
        frame = frame.f_back
    return True


def _may_use(frame: FrameType, attributes: frozenset[str], snapshot: Snapshot) -> bool:
    """Tell whether the code of a frame, or what it leads to, may use any of these attributes."""
    home, names = frame.f_globals.get("__name__"), names_in(frame.f_code)
    is_named = package_of(home) != "treefold" and not attributes.isdisjoint(names)
    is_hidden = computes_names(frame.f_code) and not is_framework(home)
    return is_named or is_hidden or snapshot.reach.usage.takes_all


def _called_from_c(frame: FrameType, snapshot: Snapshot) -> str:
    """Name a function with effects that `map` or a `partial` may call, which no hook would see."""
    code, variables, reach = frame.f_code, frame.f_globals, snapshot.reach
    found = [*objects_named(code, variables, only_passed=True), *[x.func for x in reach.partials]]
    named = list(objects_named(code, variables))
    if "key" in names_in(code) or any(map(_calls_in_c, named)):
        found += *reach.kept_in_c, *frame.f_locals.values(), *(named if imports(code) else ())
    in_c = [x for x in found if type(x) is BuiltinFunctionType]
    return next((x.__name__ for x in in_c if not is_pure_in_c(x)), "")


def _calls_in_c(x: object) -> bool:
    """Tell whether this is one of Python's own ways to call a function on each item."""
    is_of_itertools = type(x) is type and x.__module__ == "itertools"
    return is_of_itertools or x is map or x is filter or x is reduce


def _reads_file(function: BuiltinFunctionType, frame: FrameType) -> bool:
    """Tell whether a call reads a file, which may change, other than to show or compile source."""
    is_named_so = function.__name__.startswith(("open", "read"))
    is_read = is_named_so and home_in_c(function) in ("io", "_io")
    if not (is_read or function in _READ_FILES):
        return False
    homes = [package_of(x.f_globals.get("__name__")) for x, _ in walk_stack(frame)]
    first = next((x for x in homes if x == "linecache" or not is_standard(x)), "")
    return first not in ("linecache", "treefold")


def _is_own_work(frame: FrameType | None) -> bool:
    """Tell whether a frame is torch code that `DryRun` called, as to list a module's buffers."""
    while frame and package_of(frame.f_globals.get("__name__")) == "torch":
        frame = frame.f_back
    return frame is not None and frame.f_code in _DRY_RUNS_OWN


@lru_cache(maxsize=4096)
def _serves_threads(kind: type) -> bool:
    """Tell whether a container is also a queue or the like, whose changes no snapshot sees."""
    bases = [x.__module__ for x in kind.__mro__]
    return issubclass(kind, list | dict | set | deque) and any(map(is_between_threads, bases))


@lru_cache(maxsize=4096)
def _defining_module(kind: type, method: str) -> str:
    """Return the module of the base class that implements a method in C, or ""."""
    in_c = [
        x for x in kind.__mro__ if method in vars(x) and type(vars(x)[method]) is not FunctionType
    ]
    return str(in_c[0].__module__) if in_c else ""
