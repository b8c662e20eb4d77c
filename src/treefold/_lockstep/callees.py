"""Decide which callees lockstep steps into, and keep their lowered code."""

from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import NamedTuple

from torch import nn

from treefold._ir.reason import Cause, Reason
from treefold._lockstep.program import LoweredFunction
from treefold._ops.target import Marked, unmarked
from treefold._state.code import is_framework, is_standard
from treefold._state.effects import Refused
from treefold._torch.internals import under_grad_mode
from treefold._torch.modules import is_called_as_usual, runs_hooks
from treefold._tuning import thresholds

_MAX_PROGRAMS = 256


class Opened(NamedTuple):
    """What a call runs."""

    program: LoweredFunction
    owner: object
    """The object that the function is a method of, or None."""
    grad: bool | None
    """Whether a decorator turns gradients on or off, if one does."""


class Programs:
    """The functions of one model that have been lowered, or have failed to be."""

    def __init__(self) -> None:
        self._known: dict[FunctionType, tuple[object, LoweredFunction | Reason]] = {}
        self.attributes = frozenset[str]()
        self.may_recurse = thresholds.is_lockstep_first
        """Whether recursion is worth a try. Unless it reads values, a tape takes fewer steps."""

    def learn(self, attributes: Iterable[str]) -> bool:
        """Note attributes that examples assign. If any is new, all functions are lowered anew."""
        if self.attributes.issuperset(attributes):
            return False
        self.attributes = self.attributes.union(attributes)
        self._known.clear()
        return True

    def open(self, callee: object) -> Opened | Reason:
        """Return what a call runs, or why lockstep cannot step into it."""
        callee = (
            unmarked(callee) if isinstance(callee, Marked) and callee._target.is_traced else callee
        )
        is_container = isinstance(callee, nn.Sequential)
        if isinstance(callee, nn.Module) and is_called_as_usual(callee) and not runs_hooks(callee):
            callee = callee.forward
        is_method = type(callee) is MethodType
        function, grad = under_grad_mode(callee.__func__ if is_method else callee)  # type: ignore[attr-defined]
        home = getattr(function, "__globals__", {}).get("__name__")
        if (
            type(function) is not FunctionType
            or is_standard(home)
            or (is_framework(home) and not is_container)
        ):
            return Reason(Cause.OTHER, "is no function of Python's, or has hooks")
        code, found = self._known.get(function, (None, None))
        if code is not function.__code__ or found is None:
            if len(self._known) >= _MAX_PROGRAMS:  # a model may be given ever new functions
                self._known.clear()
            try:
                found = LoweredFunction.of(function, self.attributes)
            except Refused as refusal:
                found = refusal.reason
            self._known[function] = function.__code__, found
        owner = callee.__self__ if is_method else None  # type: ignore[attr-defined]
        return found if isinstance(found, Reason) else Opened(found, owner, grad)
