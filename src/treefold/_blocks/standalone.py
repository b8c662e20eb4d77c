"""The program that a block keeps for itself, to be evaluated, called, or held by a module."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from treefold._blocks.compilable import Compilable, walk
from treefold._blocks.program import Program
from treefold._blocks.types import PY, ResultType, SequenceType, TensorType, TupleType
from treefold._eager.recorder import running
from treefold._ir.containers import leaves


def program_for(block: Compilable, value: Any = None) -> Program:
    """The block's own program. An undeclared input type is taken from the value."""
    if block._program is None or block._program.wirings != Compilable._wirings:
        block._program = Program().build(block, block.input_type or _type_of(value))
    program: Program = block._program
    return program


def _type_of(value: Any) -> ResultType:
    if isinstance(value, Tensor):
        usual = (recorder := running.recorder) and value.dtype is recorder.setting.dtype
        return TensorType(value.shape, "float32" if usual else value.dtype)
    if not isinstance(value, list | tuple) or not any(map(torch.is_tensor, leaves(value))):
        return PY
    if isinstance(value, list):
        return SequenceType(_type_of(value[0]))
    return TupleType(map(_type_of, value))


def weights_of(block: Compilable) -> nn.Module:
    """A module with a block's weights, for the module that holds the block."""
    try:
        return program_for(block)
    except TypeError as error:
        parts = [None] if block.input_type else [x._named_weights() for x in walk(block)]
        if None in parts:
            error.add_note("A block needs its input type to have weights: use set_input_type.")
            raise
    early = Program()  # the block takes tensors of a type that its first call will tell
    # Functions come before sources, as their weights' names are numbered.
    found = [x for part in parts for x in part or ()]
    early._register(sorted(found, key=attrgetter("is_source")))
    return early
