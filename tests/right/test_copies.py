"""Copies of computed values, and writes to them under inference mode."""

import copy

import torch
from loops import same_as_loop, sequences
from torch import nn

import treefold as td


@same_as_loop
def test_a_deep_copy_of_many_computed_tensors(autobatch):
    layer = nn.Linear(4, 4)

    @torch.no_grad()
    def example(x):
        states = [layer(x.mean(0)) + i for i in range(30)]
        copies = copy.deepcopy([*states, states[0]])
        return torch.stack(copies) * (copies[0] is copies[-1])

    return autobatch(example, trace=False)(sequences())


@same_as_loop
def test_an_operation_that_writes_to_its_argument_under_inference_mode(autobatch):
    layer, relu = nn.Linear(4, 4), td.batched(nn.ReLU(inplace=True))
    with torch.inference_mode():
        return autobatch(lambda x: relu(layer(x[0])))(sequences())
