"""Help pickle: give it public names, and send a model to a worker, lambdas included."""

import pickle
from types import FunctionType
from typing import Any, Generic, TypeVar

import cloudpickle

Cargo = TypeVar("Cargo")


def publish(variables: dict[str, Any]) -> None:
    """Make a module the `__module__` of what it exports, so that pickles name no private file."""
    for x in map(variables.get, variables["__all__"]):
        if isinstance(x, type | FunctionType):
            # doctest collects only those methods that are of their class's module.
            members = [getattr(y, "__func__", y) for y in vars(x).values()]
            for own in x, *[y for y in members if isinstance(y, FunctionType)]:
                own.__module__ = variables["__name__"]


class Shipped(Generic[Cargo]):
    """Holds an object that is to be pickled by cloudpickle. A forked worker just inherits it."""

    def __init__(self, cargo: Cargo) -> None:
        self.cargo = cargo

    def __getstate__(self) -> bytes:
        return bytes(cloudpickle.dumps(self.cargo))

    def __setstate__(self, packed: bytes) -> None:
        self.cargo = pickle.loads(packed)
