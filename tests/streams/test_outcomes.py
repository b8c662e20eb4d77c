"""Each example gets the loop's result or error, whatever the others do and whenever it comes."""

import random
import time
from concurrent.futures import wait

import pytest
import torch
from free_programs import FREE_RULES, WEAVABLE_RULES
from programs import Loop, Machine, draw
from torch import nn
from torch.testing import assert_close

import treefold as td
from treefold._tuning import thresholds

ERRORS = {
    **dict.fromkeys(["early", "late"], ZeroDivisionError),
    **dict.fromkeys(["read", "unread", "alone", "forked"], IndexError),
    "endless": RuntimeError,
}


class Faulty(nn.Module):
    def __init__(self, machine):
        super().__init__()
        self.machine, self.lookup = machine, td.batched(nn.Embedding(2, 2))

    def forward(self, job):
        example, fault = job
        x = self.lookup(5 if ERRORS.get(fault) is IndexError else 1 // (fault != "early"))
        if fault == "alone":  # where it cannot pause
            torch.tensor([x[0]]).tolist()
        if fault == "forked":
            td.fork(lambda y: y.sum().item(), [x, self.lookup(0), x])
        result = self.machine(example)
        while fault == "endless" or (fault == "read" and x.sum() > 99):
            x.exp().sum().item()
        return 1 / 0 if fault == "late" else result


def setting_for(seed, options, monkeypatch):
    """A model, its jobs, and what the loop gives for each."""
    monkeypatch.setattr(thresholds, "garbage_bytes", 2**22 * (seed % 2))
    monkeypatch.setattr(thresholds, "freed_bytes", 2**22 * (seed % 2))
    rng, is_woven = random.Random(seed), seed % 4 == 3
    program = draw(seed, is_woven, WEAVABLE_RULES if is_woven else FREE_RULES)
    model = td.autobatch(Faulty(Machine(td, seed)), max_calls=4000, **options)
    faults = [None] * 12 + (["unread"] if is_woven else list(ERRORS))
    jobs = [(rng.choice(program.examples), rng.choice(faults)) for _ in range(12)]
    with torch.no_grad():
        expected = [ERRORS.get(fault) or Machine(Loop, seed)(example) for example, fault in jobs]
    if is_woven:
        model.weave((program.examples[0], None))  # whose probe a bad id would fail
        jobs = [model.weave(job) if rng.random() < 0.7 else job for job in jobs]
    return model, jobs, expected, 1e-4 if program.features & {"lower", "lift"} else 1e-9


def assert_outcome(found, expected, index, tolerance):
    if isinstance(expected, type):
        assert type(found) is expected and found.example_index == index
    elif isinstance(found, Exception):
        raise found
    else:
        assert_close(found, expected, rtol=tolerance, atol=tolerance)


def test_a_stream_equals_the_loop(seed, options, monkeypatch):
    model, jobs, expected, tolerance = setting_for(seed, options, monkeypatch)
    ordered = seed % 3 > 0
    stream = model.stream(jobs, max_examples=1 + seed % 7, ordered=ordered, return_exceptions=True)
    found = list(enumerate(stream) if ordered else stream)
    assert sorted(index for index, _ in found) == list(range(len(jobs)))
    for index, outcome in found:
        assert_outcome(outcome, expected[index], index, tolerance)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_so_does_a_server_while_requests_are_cancelled(seed, options, monkeypatch):
    model, jobs, expected, tolerance = setting_for(seed, options, monkeypatch)
    rng, futures = random.Random(seed), []
    with model.serve(max_examples=1 + seed % 7) as server:
        for job in jobs:
            futures.append(server.submit(job))
            time.sleep(rng.choice([0, 0, 0.001, 0.01]))
            if rng.random() < 0.25:
                rng.choice(futures).cancel()
    assert not wait(futures, timeout=0).not_done
    for index, future in enumerate(futures):
        if not future.cancelled():
            outcome = future.exception() or future.result()
            assert_outcome(outcome, expected[index], index, tolerance)
