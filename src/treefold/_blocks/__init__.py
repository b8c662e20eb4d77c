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
    "Fold",
    "ForwardDeclaration",
    "FractalNet",
    "FromTensor",
    "Function",
    "GetItem",
    "IOBase",
    "Identity",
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
    "TupleType",
    "Vector",
    "Void",
    "VoidType",
    "While",
    "Zeros",
    "Zip",
    "ZipWith",
    "canonicalize_type",
    "convert_to_block",
    "convert_to_type",
    "create_variable_scope",
    "epochs",
    "group_by_batches",
]
