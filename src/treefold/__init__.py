"""Dynamic batching for PyTorch: write the model for one example, and run a batch of them fast."""

import importlib
from typing import TYPE_CHECKING, Any

from treefold import _pickles, nn
from treefold._inspect.check import check
from treefold._inspect.explain import explain
from treefold._model.collation import Schedule
from treefold._model.examples import each
from treefold._model.markers import ragged, shared
from treefold._model.model import Autobatch, autobatch
from treefold._model.operation import batched, traced
from treefold._model.sampler import BalancedSampler
from treefold._model.server import Server
from treefold._pause.runner import fork
from treefold._ragged.ragged import Ragged
from treefold._shipping import publish as _publish
from treefold._weave.files import load_weaves, save_weaves
from treefold._weave.weave import Weave

if TYPE_CHECKING:
    from treefold._blocks import *

__all__ = [
    "FC",
    "RNN",
    "AllOf",
    "Autobatch",
    "BalancedSampler",
    "Block",
    "Broadcast",
    "BroadcastSequenceType",
    "Compiler",
    "Composition",
    "Concat",
    "Cond",
    "EdibleIterator",
    "Embedding",
    "EvalPlan",
    "Fold",
    "ForwardDeclaration",
    "FractalNet",
    "FromTensor",
    "Function",
    "GetItem",
    "IOBase",
    "Identity",
    "InferPlan",
    "InputTransform",
    "Layer",
    "Length",
    "Map",
    "Max",
    "Mean",
    "Metric",
    "Min",
    "NGrams",
    "Nth",
    "OneHot",
    "OneHotFromList",
    "OneOf",
    "Optional",
    "Pipe",
    "Plan",
    "PyObjectType",
    "Ragged",
    "Record",
    "Reduce",
    "ResultType",
    "Scalar",
    "Schedule",
    "ScopedLayer",
    "SequenceType",
    "SerializedMessageToTree",
    "Server",
    "Slice",
    "Sum",
    "Tensor",
    "TensorType",
    "TrainPlan",
    "TupleType",
    "Vector",
    "Void",
    "VoidType",
    "Weave",
    "While",
    "Zeros",
    "Zip",
    "ZipWith",
    "autobatch",
    "batched",
    "build_optimizer_from_params",
    "canonicalize_type",
    "check",
    "convert_to_block",
    "convert_to_type",
    "create_variable_scope",
    "define_plan_flags",
    "each",
    "epochs",
    "explain",
    "fork",
    "group_by_batches",
    "load_weaves",
    "nn",
    "parse_spec",
    "plan_default_params",
    "ragged",
    "save_weaves",
    "shared",
    "traced",
]

_publish(globals())
_pickles.install()


def __getattr__(name: str) -> Any:
    """Load the blocks and `treefold.graph` when first used, as they are most of the package."""
    if name in ("blocks", "graph", "loom"):
        return importlib.import_module(f"treefold.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'treefold' has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module("treefold._blocks"), name))


def __dir__() -> list[str]:
    return [*__all__, "blocks", "graph", "loom", *(x for x in globals() if x.startswith("__"))]
