"""Run a program with a plain loop and with `td.autobatch`, and compare what it returns."""

import functools
import inspect
import os
import random
import subprocess
import sys
import textwrap

import numpy as np
import torch
from torch.testing import assert_close

import treefold as td


def loop(function, stack=True, **options):
    """The oracle. It stands in for `td.autobatch`, and runs one example at a time."""

    def run(*columns, **shared):
        results = [function(*example, **shared) for example in zip(*columns, strict=True)]
        return torch.stack(list(map(torch.as_tensor, results))) if stack else results

    run.weave, run.collate = lambda example: example, list
    run.stream = lambda examples: map(torch.no_grad()(function), examples)
    return run


def same_as_loop(program):
    """Make a test of a program whose first parameter is `loop`, and then `td.autobatch`.

    Both runs start from the same random state, and must return the same. Any other parameters are
    left for pytest to fill.
    """

    def outcome(autobatch, arguments):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        return program(autobatch, **arguments)

    @functools.wraps(program)
    def test(**arguments):
        expected = outcome(loop, arguments)
        assert expected is not None, "the program returns nothing to compare"
        actual = outcome(td.autobatch, arguments)
        assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)

    _, *others = inspect.signature(program).parameters.values()
    test.__signature__ = inspect.Signature(others)
    return test


def sequences(lengths=(3, 7, 5, 2)):
    return [torch.randn(n, 4) for n in lengths]


def run_python(source, *arguments, **environment):
    """Run a script in a new process, which must succeed, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(source), *arguments]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
