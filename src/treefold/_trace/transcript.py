"""Check that the user's Python goes the same way on tracers as it does on real tensors.

Equal results do not show that: a sample of length 1, a weight of zeros or a dropout can hide a
difference. So both runs write down their torch calls, and those must be the same.
"""

import dis
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType, FunctionType

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from treefold._ir.containers import leaves
from treefold._ir.structure import is_plain
from treefold._torch.frames import is_library, users_line
from treefold._torch.internals import tensors_among
from treefold._torch.symbols import hint
from treefold._trace.graph import Tracer, Untraceable, active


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
        self._root: FrameType | None = None
        self._codes: set[CodeType] = set()

    def run(
        self,
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: dict[str, object],
        rows: Sequence[Tensor],
    ) -> object:
        """Call a function. `rows` are the tensors that differ from call to call."""
        self._note_results(rows)
        self._note_code(function)
        self._root = sys._getframe()
        try:
            with self:
                result = function(*args, **kwargs)
        finally:
            self._root = None
        if self._failure:  # another call might not fail, or fail elsewhere
            raise Untraceable(f"catches an error of the torch call at {self._failure}")
        self._calls.append(self._described(leaves(result)))
        self._lines.append("its end")
        return result

    def require_same(self, traced: "Transcript", shares_tensors: bool) -> None:
        """Refuse a trace unless its run was like this plain one, and would be for other calls."""
        for one, other, line in zip(self._calls, traced._calls, self._lines, strict=False):
            if one != other:
                raise Untraceable(f"goes another way when it is traced, before {line}")
        for code in self._codes:
            if number := _asks_identity(code, shares_tensors):
                place = f"{Path(code.co_filename).name}:{number}"
                raise Untraceable(
                    f"tests a type or an identity that a trace cannot guard, at {place}"
                )

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs, caller = kwargs or {}, sys._getframe(1)
        is_ours = str(caller.f_globals.get("__name__")).startswith("treefold.")
        if is_ours or (active.graph and active.graph.operator):
            return func(*args, **kwargs)
        self._note_callers(caller)
        try:
            result = func(*args, **kwargs)
        except Exception:
            self._failure = users_line()
            raise
        if (
            tensors := tensors_among([*result] if isinstance(result, tuple) else result)
        ) or func is Tensor.__setitem__:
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

    def _note_callers(self, frame: FrameType | None) -> None:
        while frame and frame is not self._root and not active.graph:
            if frame.f_code not in self._codes and not is_library(frame):
                self._codes.add(frame.f_code)
                self._note_callees(frame.f_code, frame.f_globals, [*frame.f_locals.values()])
            frame = frame.f_back

    def _note_callees(self, code: CodeType, names: dict[str, object], local: list[object]) -> None:
        """A function that only works on numbers is on no stack at a torch call."""
        named = [names.get(name) for name in code.co_names]
        for x in (*local, *named):
            self._note_code(x)
            for name in code.co_names if isinstance(x, nn.Module) else ():
                self._note_code(getattr(type(x), name, None))
        self._codes.update(x for x in code.co_consts if type(x) is CodeType)

    def _note_code(self, function: object) -> None:
        if type(function) is not FunctionType or function.__code__ in self._codes:
            return
        if not str(function.__module__).startswith(("torch.", "treefold.")):
            self._codes.add(function.__code__)
            self._note_callees(function.__code__, function.__globals__, [*_cells(function)])


def _cells(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents


@lru_cache(maxsize=1024)
def _asks_identity(code: CodeType, of_tensors: bool) -> int | None:
    """The line of a test like `type(n) is int` or `n is 1`, which no symbol is told about.

    With `of_tensors`, that of any `is` but with `None` and its kin: a weight that is an argument
    may be another one in the next call.
    """
    steps = [x for x in dis.get_instructions(code) if x.opname not in ("PRECALL", "PUSH_NULL")]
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


def _decides_by_type(steps: list[dis.Instruction]) -> bool:
    """Whether a use of `type` is a call that is for more than a message or the method's class."""
    starts = [x.positions and (x.positions.lineno, x.positions.col_offset) for x in steps]
    for place, step in enumerate(steps[:-1]):
        if step.opname == "CALL" and starts[place] == starts[0]:
            is_of_self = place == 2 and steps[1].argval == "self"
            after = steps[place + 1].opname
            return not (is_of_self or after.startswith(("FORMAT_", "CONVERT_", "LOAD_ATTR")))
    return False
