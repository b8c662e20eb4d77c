"""What a model has learned about the functions and modules that its examples call.

Each is first tried whole. If that fails it runs as Python, and what it calls is tried in turn. A
failure is remembered, and every choice is made from counts.
"""

import inspect
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum
from types import CodeType, FunctionType

from torch import nn

from treefold._eager.traced_calls import Declined, Scope
from treefold._ir.reason import Cause, Reason
from treefold._state.code import is_framework, is_installed, is_standard
from treefold._torch.modules import is_training

_FREE_TRIES, _CALLS_PER_TRY = 3, 16
_FEW_DECLINED = 8
_MAX_CHOICES = 4096
RESUMES = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
LOOKS_AT_FRAMES = frozenset(["_getframe", "currentframe", "f_back", "extract_stack"])


class Way(Enum):
    WATCHED = "runs as Python for now, to see how many calls it records"
    TRACED = "is one call, wherever a trace holds"
    OPENED = "runs as Python, and the functions that it calls are tried"
    PLAIN = "runs as it is"


@dataclass(eq=False, slots=True)
class Budget:
    """Limits the tries at tracing one piece of code, by how many calls its traces have served."""

    tries: int = 0
    served: int = 0

    def spend(self) -> Declined | None:
        if self.tries >= _FREE_TRIES + self.served // _CALLS_PER_TRY:
            what = "would need a new trace for nearly every call, as its arguments or state vary"
            return Declined(Reason(Cause.MANY_KINDS, what), Scope.CALL)
        self.tries += 1
        return None


@dataclass(eq=False, slots=True)
class Choice:
    """The way of one function or module. `keep` holds whatever its key names by id."""

    way: Way
    keep: object = None
    budget: Budget = field(default_factory=Budget)
    is_library: bool = False
    reason: Reason | None = None
    """Why it is not traced, once that has been tried."""
    served: int = 0
    declined: int = 0
    has_tried: bool = False
    inlined: int = 0
    """How often it has run as Python with its callees tried."""
    is_useful: bool = False
    """Whether a function has been traced that it calls, directly or not."""

    def note(self, declined: Declined) -> None:
        """Count a call that was not traced, and give up if too few are."""
        self.declined += 1
        is_futile = self.declined > _FEW_DECLINED + self.served and declined.scope is Scope.CALL
        if declined.scope is Scope.ALWAYS or is_futile:
            self.way, self.reason = Way.OPENED, declined.reason


class Choices:
    """The choices for one model under one setting of its training flags."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Choice] = {}
        self._budgets = weakref.WeakKeyDictionary[type, Budget]()

    def of_function(self, function: FunctionType, owner: object = None) -> Choice:
        """Return the choice that all closures of one code share. Each module has its own."""
        inner = inspect.unwrap(function) if "__wrapped__" in function.__dict__ else function
        code: CodeType = getattr(inner, "__code__", function.__code__)
        owner = owner if isinstance(owner, nn.Module) else None
        if found := self._known.get(key := (id(function.__code__), id(code), id(owner))):
            return found
        home = str(getattr(inner, "__globals__", function.__globals__).get("__name__"))
        is_plain = is_framework(home) or is_standard(home) or code.co_flags & RESUMES
        if is_plain or not LOOKS_AT_FRAMES.isdisjoint(code.co_names):
            way = Way.PLAIN
        else:
            way = Way.WATCHED if is_installed(home) else Way.TRACED
        return self._add(key, Choice(way, (function.__code__, code), is_library=is_installed(home)))

    def of_module(self, module: nn.Module, is_model: bool = False) -> Choice:
        """Return a module's choice. One of torch's own layers is about one call as it is."""
        found = self._known.get(key := (id(module), is_training(module)))
        if found and isinstance(found.keep, weakref.ref) and found.keep() is module:
            return found
        is_layer = not module._modules and is_framework(type(module).forward.__module__)
        way = Way.PLAIN if is_layer and not is_model else Way.TRACED
        budget = self._budgets.setdefault(type(module), Budget())
        return self._add(key, Choice(way, weakref.ref(module), budget))

    def of_run(self, code: CodeType, variables: dict[str, object]) -> Choice:
        """Return the choice for a run of statements with these globals. It keeps their function."""
        found = self._known.get(key := (id(code), id(variables)))
        return found or self._add(key, Choice(Way.TRACED, FunctionType(code, variables)))

    def of_callable(self, model: object) -> Choice:
        """Return the choice for the model's own function, whatever its class."""
        return self._known.get(id(model)) or self._add(id(model), Choice(Way.TRACED, model))

    def _add(self, key: Hashable, choice: Choice) -> Choice:
        if len(self._known) >= _MAX_CHOICES:  # examples may make ever new modules and code
            self._known = {k: x for k, x in self._known.items() if x.served > 1 or x.reason}
            self._known = {} if len(self._known) > _MAX_CHOICES // 2 else self._known
        self._known[key] = choice
        return choice
