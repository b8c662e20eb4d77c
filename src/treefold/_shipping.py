"""Send a model to a worker process, lambdas included."""

import pickle
from typing import Any, Generic, TypeVar

import cloudpickle

Cargo = TypeVar("Cargo")


class Shipped(Generic[Cargo]):
    """A forked worker has the cargo already. For any other, cloudpickle packs it."""

    def __init__(self, cargo: Cargo) -> None:
        self.cargo = cargo

    def __getstate__(self) -> bytes:
        packed: bytes = cloudpickle.dumps(self.cargo)
        return packed

    def __setstate__(self, packed: Any) -> None:
        self.cargo = pickle.loads(packed)
