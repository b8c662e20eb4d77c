"""Without gradients, a batch's peak memory stays near that of its live values."""

import sys

import pytest
from loops import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# The peak that `getrusage` reports would start at the parent's, and hide any growth below that.
SETTING = r"""
    import re, sys, torch, treefold as td
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)

    def print_growth_in_mib(run, warm_up, examples):
        def peak():
            return int(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1]) // 1024

        run(warm_up)
        before = peak()
        run(examples)
        print(peak() - before)
"""

DEEP_NETWORK = """
    layer, how = torch.nn.Linear(64, 64), sys.argv[1]

    def network(x):
        for _ in range(40):
            x = layer(x).relu()
        return x.sum().item() if how == "read" else x.sum()

    model = td.autobatch(network, stack=False)
    run = (lambda xs: list(model.stream(xs))) if how == "stream" else model
    print_growth_in_mib(run, *([torch.randn(n + i, 64) for i in range(8)] for n in (2, 2000)))
"""

ROW_BY_ROW = """
    cell, project = torch.nn.GRUCell(64, 64), torch.nn.Linear(64, 64)

    def encode(x):
        y, h = project(x), torch.zeros(64)
        for t in range(len(x)):
            h = cell(y[t], h)
        return h

    batches = ([torch.randn(n, 64) for _ in range(16)] for n in (20, 500))
    print_growth_in_mib(td.autobatch(encode), *batches)
"""


@pytest.mark.parametrize("how", ["plain", "read", "stream"])
def test_dead_values_are_freed_even_before_a_read_and_in_a_stream(how):
    """The network makes 80 values, each of 4 MiB."""
    assert int(run_python(SETTING + DEEP_NETWORK, how, MALLOC_MMAP_THRESHOLD_="65536")) < 64


def test_reading_rows_one_by_one_takes_memory_linear_in_the_length():
    """The data has 2 MiB, and a copy of it for each row would take 1,000."""
    assert int(run_python(SETTING + ROW_BY_ROW)) < 200
