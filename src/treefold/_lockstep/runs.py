"""A run of statements that wait to be traced together, with the values that they are given."""

import ast
from collections.abc import Sequence
from types import BuiltinMethodType, MethodType

import numpy as np
from torch import Tensor

from treefold._lockstep.arguments import may_be_argument
from treefold._lockstep.frames import Frame
from treefold._lockstep.handles import Handle, Tensors
from treefold._lockstep.objects import PLAIN, SCALARS, HeldObject, holding
from treefold._lockstep.syntax import Statement
from treefold._lockstep.variables import Group, Vector, each_of, first_of, vector_of
from treefold._ragged.arrays import ints

_FIXED = PLAIN | SCALARS | {Handle}
_METHODS = BuiltinMethodType, MethodType
_LIKE_NUMBERS = np.float64, np.float32, np.int64, np.int32  # to an operator of torch's


class Run:
    """The statements that wait to run as one region. Later ones that need none of them go ahead."""

    def __init__(self, takes_containers: bool = False) -> None:
        self.statements: list[Statement] = []
        self.loads: set[str] = set()
        self.stores: set[str] = set()
        self.looked_up: dict[tuple[Statement, str], Vector] = {}
        self._takes_containers = (
            takes_containers  # which a function that it calls may turn out to change
        )

    def containers(self, statement: Statement, frame: Frame, group: Group) -> list[str]:
        """List the variables that a statement reads, and whose objects an example could change."""
        return [
            name
            for name in statement.loads
            if name not in self.stores
            and frame.variables[name].has_lists
            and type(x := frame.variables[name].get(group)) is list
            and not _FIXED.issuperset(map(type, x))
        ]

    def must_precede(self, statement: Statement, containers: Sequence[str]) -> bool:
        """Tell whether a later statement, which reads none of their results, must still wait."""
        stores = statement.stores
        is_apart = self.loads.isdisjoint(stores) and self.stores.isdisjoint(stores)
        return not is_apart or bool(containers and self._takes_containers)

    def add(
        self, statement: Statement, frame: Frame, group: Group, containers: Sequence[str]
    ) -> bool:
        """Add a statement, unless it plainly has an argument that no trace takes. Tell which."""
        given = self._look_up(statement, frame, group)
        for name in frame.program.inputs(statement, tuple(given)):
            if (
                name not in self.stores
                and type(x := frame.variables[name].get(group)) is not Tensors
            ):
                if _is_operator(statement) and type(first_of(x)) in _LIKE_NUMBERS:
                    numbers = [
                        y.item() if type(y) in _LIKE_NUMBERS else y for y in each_of(x, len(group))
                    ]
                    given[ast.dump(ast.Name(name, ast.Load()))] = numbers
                elif not may_be_argument(first_of(x)):
                    return False
        if given and not all(may_be_argument(first_of(x)) for x in given.values()):
            return False
        self.statements.append(statement)
        self.loads.update(statement.loads)
        self.stores.update(statement.stores)
        for text, x in given.items():
            self.looked_up[statement, text] = x
        self._takes_containers |= bool(containers)
        return True

    def _look_up(self, statement: Statement, frame: Frame, group: Group) -> dict[str, Vector]:
        """Take out of containers and objects the parts that a statement needs, for its trace."""
        found = dict[str, Vector]()
        for root, text, code, place in frame.program.lookups(statement):
            if not self.stores.isdisjoint(code.names) or any(text in x for x in found):
                continue
            if type(vector := frame.variables[root].get(group)) is Tensors:
                rows = place and _rows(vector, frame.evaluate(place, group), len(group))
                found |= {text: rows} if rows else {}
            elif not _is_whole(vector) and (x := frame.evaluate(code, group)) is not None:
                if _is_method_of_data(first_of(x)):
                    continue
                found[text] = vector_of(x) if type(x) is list else x
        return found


def _rows(tensors: Tensors, places: Vector | None, count: int) -> Tensors | None:
    """Take a row of each tensor. A trace would copy them whole whenever the group changes."""
    indices = [] if places is None or type(places) is Tensors else each_of(places, count)
    return tensors.selected(ints(indices)) if set(map(type, indices)) == {int} else None


def _is_method_of_data(x: object) -> bool:
    """Tell whether this is a method of a list or a tensor, which a trace is to look up itself."""
    if type(x) is not HeldObject:
        return callable(x)
    value = holding(x).value
    return type(value) in _METHODS and isinstance(value.__self__, Tensor)


def _is_operator(statement: Statement) -> bool:
    return statement.is_atomic and not isinstance(getattr(statement.node, "value", None), ast.Call)


def _is_whole(vector: Vector) -> bool:
    """Tell whether a trace takes such values themselves, and looks into them as it runs."""
    if type(x := first_of(vector)) in _FIXED:
        return True
    return type(x) is HeldObject and not holding(x).is_own and callable(holding(x).value)
