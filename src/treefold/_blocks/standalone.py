"""The program that a block keeps for itself, to be evaluated, called, or held by a module."""

from typing import Any

import torch
from torch import Tensor, nn

from treefold._autobatch.context import context
from treefold._autobatch.structure import leaves
from treefold._blocks.block import Block, walk
from treefold._blocks.inference import IOBase
from treefold._blocks.kernels import Kernel, named_by
from treefold._blocks.program import Program
from treefold._blocks.tensors import FromTensor, Function
from treefold._blocks.types import PY, VOID, ResultType, SequenceType, TensorType, TupleType


def program_for(block: Block, value: Any = None) -> Program:
    """The block's own program. An undeclared input type is taken from the value."""
    if block._program is None or block._program.wirings != Block._wirings:
        block._program = Program().build(block, block.input_type or _type_of(value))
    return block._program


def _type_of(value: Any) -> ResultType:
    if isinstance(value, Tensor):
        usual = context.recorder and value.dtype is context.recorder.setting.dtype
        return TensorType(value.shape, "float32" if usual else value.dtype)
    if not isinstance(value, list | tuple) or not any(map(torch.is_tensor, leaves(value))):
        return PY
    if isinstance(value, list):
        return SequenceType(_type_of(value[0]))
    return TupleType(map(_type_of, value))


def weights_of(block: Block) -> nn.Module:
    """A module with a block's weights, for the module that holds the block."""
    try:
        return program_for(block)
    except TypeError as error:
        functions = [x.tf_fn for x in walk(block) if isinstance(x, Function)]
        if block.input_type or any(isinstance(x, IOBase) for x in functions):
            error.add_note("A block needs its input type to have weights: use set_input_type.")
            raise
    early = Program()  # the block takes tensors of a type that its first call will tell
    kernels = [Kernel(len, VOID, *named_by(x)) for x in functions]  # type: ignore[arg-type]
    sources = [x for x in walk(block) if isinstance(x, FromTensor)]
    for source in sources:
        source._resolve({})
    early._register(kernels + [x._kernel for x in sources if x._kernel])
    return early
