"""Fold's blocks, types, layers and `Compiler`, which `treefold` loads on first use."""

from treefold._blocks.block import Block, convert_to_block
from treefold._blocks.choice import Cond, OneOf, Optional, While
from treefold._blocks.combinators import AllOf, Identity, Pipe, Record, Void
from treefold._blocks.compiler import Compiler
from treefold._blocks.composition import Composition
from treefold._blocks.fractal import FractalNet
from treefold._blocks.inference import IOBase
from treefold._blocks.inputs import InputTransform, OneHot, OneHotFromList, Scalar, Tensor, Vector
from treefold._blocks.layers import FC, Embedding, Layer, ScopedLayer, create_variable_scope
from treefold._blocks.messages import SerializedMessageToTree
from treefold._blocks.metrics import Metric
from treefold._blocks.plan_options import (
    build_learning_rate_decay_from_params,
    build_optimizer_from_params,
    define_plan_flags,
    parse_spec,
    plan_default_params,
)
from treefold._blocks.plans import EvalPlan, InferPlan, Plan, TrainPlan
from treefold._blocks.recursion import ForwardDeclaration
from treefold._blocks.selection import Broadcast, GetItem, Length, NGrams, Nth, Slice, Zip
from treefold._blocks.sequences import RNN, Fold, Map, Max, Mean, Min, Reduce, Sum, ZipWith
from treefold._blocks.tensors import Concat, FromTensor, Function, Zeros
from treefold._blocks.types import (
    BroadcastSequenceType,
    PyObjectType,
    ResultType,
    SequenceType,
    TensorType,
    TupleType,
    VoidType,
    canonicalize_type,
    convert_to_type,
)
from treefold._blocks.utilities import EdibleIterator, epochs, group_by_batches

__all__ = [
    "FC",
    "RNN",
    "AllOf",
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
    "Record",
    "Reduce",
    "ResultType",
    "Scalar",
    "ScopedLayer",
    "SequenceType",
    "SerializedMessageToTree",
    "Slice",
    "Sum",
    "Tensor",
    "TensorType",
    "TrainPlan",
    "TupleType",
    "Vector",
    "Void",
    "VoidType",
    "While",
    "Zeros",
    "Zip",
    "ZipWith",
    "build_learning_rate_decay_from_params",
    "build_optimizer_from_params",
    "canonicalize_type",
    "convert_to_block",
    "convert_to_type",
    "create_variable_scope",
    "define_plan_flags",
    "epochs",
    "group_by_batches",
    "parse_spec",
    "plan_default_params",
]
