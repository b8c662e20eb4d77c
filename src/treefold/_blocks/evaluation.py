"""Run a block on one example, to look at its result. This adds nothing to a graph."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

import treefold.graph as tf
from treefold._blocks.batch import BlockModel
from treefold._blocks.compilable import Compilable
from treefold._blocks.program import Program, on_tensors
from treefold._blocks.run import MeasuredRun
from treefold._blocks.standalone import program_for
from treefold._blocks.types import PY, VOID
from treefold._eager.recorder import apart, running
from treefold._model.model import autobatch
from treefold._model.ways import run_batch
from treefold.graph._runtime.run import Run
from treefold.graph._state.foreign import OwnStore, evaluate_alone, initialise_missing


def _compiled(block: Compilable) -> Program:
    if block.input_type not in (None, PY, VOID):
        block._in.refuse("a Python object, as the root of a model")
    program = program_for(block)
    program.floats = block._floats
    return program


def evaluate(block: Compilable, example: Any, feed_dict: Any, session: Any, tolist: bool) -> Any:
    session = session or tf.get_default_session()
    with session.graph.as_default() if session else nullcontext():
        program = _compiled(block)
    with apart(), torch.no_grad():
        if session:
            initialise_missing(session, feed_dict)
            values = session._compute(run := session._start(), program.graph_tensors, feed_dict)
        else:
            values = evaluate_alone(run := Run(OwnStore()), program.graph_tensors, feed_dict or {})
        scratch = program.scratch(run, dict(zip(program.graph_tensors, values, strict=True)))
        (result,) = run_batch(BlockModel(program, stack=False), [(example,)], {}, scratch=scratch)
        run.commit()

    def convert(_: Any, x: torch.Tensor) -> Any:
        return x.tolist() if tolist else np.array(x.numpy(force=True))

    output = on_tensors(block.output_type, convert, result[0] if program.metrics else result)
    if not program.metrics:
        return output
    return output, {name: convert(None, x) for name, x in result[1].items()}


def depth_of(block: Compilable, example: Any) -> int:
    program = _compiled(block)

    def measure(example: Any) -> int:
        recorder = running.recorder
        assert recorder
        recorder.builder.pins += 1
        program.apply_to(run := MeasuredRun(recorder), example)
        return run.depth

    if program.branches:  # its depth depends on computed values
        with torch.no_grad():
            return int(autobatch(measure)([example]))
    with apart(), BlockModel(program)._weaver(1) as recorder:
        return recorder.run(lambda _: measure(example), [0])[0]  # type: ignore[no-any-return]
