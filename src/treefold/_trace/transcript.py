"""Check that the user's Python goes the same way on tracers as it does on real tensors.

Equal results do not show that: a sample of length 1, a weight of zeros or a dropout can hide a
difference. So both runs write down their torch calls, and those must be the same.
"""

import dis
import sys
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from treefold._ir.containers import leaves
from treefold._ir.structure import is_plain
from treefold._torch.calls import Args, Func, Kwargs, tensors_among
from treefold._torch.frames import line_in, package_in, profiled, users_line
from treefold._torch.symbols import hint
from treefold._trace.graph import Tracer, Untraceable, active

_NOT_USERS = {"torch", "treefold", "numpy", *sys.stdlib_module_names}


class _Origins(frozenset[tuple[int, int]]):
    """The calls that gave a tensor, each with its place among their results.

    One run may give an argument back where the other gives a view, so one in common is enough.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Origins) and not self.isdisjoint(other)


class Transcript(TorchFunctionMode):
    """The torch calls of one run, with symbols as their values in the sample."""

    def __init__(self) -> None:
        self._calls: list[object] = []
        self._lines: list[str] = []
        self._origins = WeakTensorKeyDictionary()
        self._failure = ""
        self._skipped: FrameType | None = None
        self.codes: set[CodeType] = set()
        """The user's and libraries' code that has run."""
        self.python_calls = 0

    @property
    def torch_calls(self) -> int:
        return len(self._calls) - 1

    def run(self, call: Func, rows: Sequence[Tensor]) -> object:
        """Run `call`, and note its torch calls. `rows` are its stacked arguments."""
        self._note_results(rows)
        with self:
            result = call() if active.graph else self._noting_code(call)
        if self._failure:  # another call might not fail, or fail elsewhere
            raise Untraceable("catches an error of the torch call", line=self._failure)
        self._calls.append(self._described(leaves(result)))
        self._lines.append("its end")
        return result

    def require_same(self, traced: "Transcript", shares_tensors: bool) -> None:
        """Refuse a trace unless its run was like this plain one, and would be for other calls."""
        for one, other, line in zip(self._calls, traced._calls, self._lines, strict=False):
            if one != other:
                raise Untraceable(f"goes another way when it is traced, before {line}")
        for code in self.codes:
            if number := _asks_identity(code, shares_tensors):
                what = "tests a type or an identity that a trace cannot guard,"
                raise Untraceable(what, line=line_in(code, number))

    def __torch_function__(
        self, func: Func, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, caller = kwargs or {}, sys._getframe(1)
        is_ours = str(caller.f_globals.get("__name__")).startswith("treefold.")
        if is_ours or (active.graph and active.graph.operator):
            return func(*args, **kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception:
            self._failure = users_line()
            raise
        tensors = tensors_among([*result] if isinstance(result, tuple) else result)
        if tensors or func is Tensor.__setitem__:
            self._calls.append((func, self._described([args, [*kwargs.items()]])))
            self._lines.append(users_line())
            self._note_results(tensors)
        return result

    def _note_results(self, tensors: Sequence[Tensor]) -> None:
        for place, x in enumerate(tensors):
            self._origins[x] = _Origins([*self._origins.get(x, ()), (len(self._calls), place)])

    def _described(self, x: object) -> object:
        if isinstance(x, Tensor):
            sample = x.sample if type(x) is Tracer else x
            return self._origins.get(x) or (id(sample) if type(sample) is nn.Parameter else Tensor)
        if isinstance(x, tuple | list):
            return list(map(self._described, x))
        if type(x) is slice:
            return slice, self._described([x.start, x.stop, x.step])
        return repr(hint(x)) if is_plain(hint(x)) else type(x)

    def _noting_code(self, call: Func) -> object:
        """Make a call under a profile hook that notes all of the user's code that runs."""
        handler = Transcript.__torch_function__.__code__

        def hook(frame: FrameType, event: str, argument: object) -> None:
            if event == "return" and frame is self._skipped:
                self._skipped = None
            elif event == "call" and not self._skipped:
                # What an import or a torch function runs in turn is none of the user's choice.
                if package_in(frame) == "importlib" or frame.f_code is handler:
                    self._skipped = frame
                elif package_in(frame) not in _NOT_USERS:
                    self.codes.add(frame.f_code)
                    self.python_calls += 1

        with profiled(hook):
            return call()


@lru_cache(maxsize=1024)
def _asks_identity(code: CodeType, of_tensors: bool) -> int | None:
    """Return the line of a test like `type(n) is int` or `n is 1`, which leaves no guard.

    With `of_tensors`, any `is` counts unless it tests for a constant such as `None`, since a weight
    that is an argument may be another one in the next call.
    """
    steps = _steps(code)
    names = {x.argval for x in steps if x.opname == "LOAD_GLOBAL"}
    names_a_type = names & {"int", "float"} or {"Tensor", "Parameter"} & {*code.co_names}
    for place, (one, other) in enumerate(pairwise(steps)):
        if one.opname == "LOAD_GLOBAL" and one.argval == "type":
            found = bool(names_a_type) and _decides_by_type(steps[place:])
        elif one.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            found = other.opname == "IS_OP" and type(one.argval) in (int, float)
        else:
            found = other.opname == "IS_OP" and of_tensors
        if found:
            return (one.positions and one.positions.lineno) or code.co_firstlineno
    return None


@lru_cache(maxsize=4096)
def tests_identity(code: CodeType) -> bool:
    """Tell whether code has an `is` that tests for anything but a constant such as `None`."""
    pairs = pairwise(_steps(code))
    return any(y.opname == "IS_OP" and x.opname != "LOAD_CONST" for x, y in pairs)


@lru_cache(maxsize=4096)
def tests_type(code: CodeType) -> bool:
    """Tell whether code may go by what `type` gives it."""
    steps = _steps(code) if "type" in code.co_names else []
    places = [i for i, x in enumerate(steps) if (x.opname, x.argval) == ("LOAD_GLOBAL", "type")]
    return any(_decides_by_type(steps[i:]) for i in places)


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [x for x in dis.get_instructions(code) if x.opname not in ("PRECALL", "PUSH_NULL")]


def _decides_by_type(steps: list[dis.Instruction]) -> bool:
    """Tell whether these instructions call `type` for more than a message or `type(self)`."""
    starts = [x.positions and (x.positions.lineno, x.positions.col_offset) for x in steps]
    for place, step in enumerate(steps[:-1]):
        if step.opname == "CALL" and starts[place] == starts[0]:
            is_of_self = place == 2 and steps[1].argval == "self"
            after = steps[place + 1].opname
            return not (is_of_self or after.startswith(("FORMAT_", "CONVERT_", "LOAD_ATTR")))
    return False
