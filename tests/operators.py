"""Run torch's own operator samples at several sizes at once, and compare with a loop.

    python tests/operators.py [--samples 8] [--plant nan|inf|-inf] [name ...]

For each size in a sample, every axis of that size is cut to make examples that differ in it.
With `--plant`, one number of every other example is replaced by that.
"""

import argparse
import itertools
import multiprocessing
import sys
import warnings
from collections import defaultdict
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import treefold as td
from treefold._tuning import thresholds

OUTCOMES = "WRONG", "crashed", "together", "by size", "skipped"
WRONG, CRASHED, TOGETHER, APART, SKIPPED = OUTCOMES
identity = td.batched(lambda x: x.clone(), name="identity")


def is_repeatable(op):
    seeded = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    usable = op.supports_dtype(torch.float64, "cpu") and "empty" not in op.name
    return usable and not (seeded or getattr(op, "has_nondeterministic_output", False))


def cut(arguments, size, new, differentiable, planted=None):
    def leaf(x):
        if not isinstance(x, torch.Tensor):
            return x
        part = x.detach()[tuple(slice(new if n == size else n) for n in x.shape)].contiguous()
        if part.is_floating_point():
            part = part * (1 - (size - new) / 50)
            if planted is not None and x is chosen and part.numel():
                part.view(-1)[torch.randint(part.numel(), ())] = planted
            return part.requires_grad_(differentiable)
        return part

    floats = [x for x in tree_leaves(arguments) if torch.is_tensor(x) and x.is_floating_point()]
    chosen = floats[torch.randint(len(floats), ())] if floats else None
    return tree_map(leaf, arguments)


def observe(run, examples):
    results = tree_leaves(run(examples))
    inputs = [x for x in tree_leaves(examples) if getattr(x, "requires_grad", False)]
    total = torch.zeros((), requires_grad=True)
    for seed, x in enumerate(results):
        if getattr(x, "requires_grad", False):
            mix = torch.randn(x.shape, dtype=x.dtype, generator=torch.Generator().manual_seed(seed))
            total = total + (x * mix).real.sum()
    gradients = torch.autograd.grad(total, inputs, materialize_grads=True) if inputs else []
    return {"value": results, "gradient": gradients}


def difference(run, examples, expected):
    """Say whether a value or a gradient differs from the loop's, and how, or else return ""."""
    for what, found in observe(run, examples).items():
        try:
            torch.testing.assert_close(found, expected[what], equal_nan=True)
        except AssertionError as error:
            return f"a {what} differs: {error}"
    return ""


def batches(op, sample, planted):
    """Examples that the loop takes, with what it gives."""
    arguments = sample.input, sample.args, sample.kwargs
    tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    if any(x.layout != torch.strided for x in tensors):
        return
    for size in sorted({n for x in tensors for n in x.shape if n > 1})[-3:]:
        examples = []
        for new in dict.fromkeys([size - 1, size, 0, 1, size // 2]):
            for differentiable in (op.supports_autograd, False):
                try:
                    example = cut(
                        arguments, size, new, differentiable, None if len(examples) % 2 else planted
                    )
                    observe(lambda xs: [call(op, *x) for x in xs], [example])
                except Exception:
                    continue
                examples.append(example)
                break
        if len(examples) > 1:
            yield examples, observe(lambda xs: [call(op, *x) for x in xs], examples)


def call(op, x, args, kwargs):
    return op(x, *args, **kwargs)


def classify(op, sample, planted=None):
    def unmarked(example):
        return call(op, *tree_map(lambda x: identity(x) if torch.is_tensor(x) else x, example))

    for examples, expected in batches(op, sample, planted):
        for function in (td.traced(lambda example: call(op, *example)), unmarked):
            model = td.autobatch(function, stack=False)
            try:
                fault = difference(model, examples, expected)
                steps = [x for x in td.explain(model, examples).steps if x.op != "identity"]
            except Exception as error:
                fault = f"it raises {error!r}"
            if fault:
                shapes = [
                    [list(x.shape) for x in tree_leaves(e) if torch.is_tensor(x)] for e in examples
                ]
                options = tree_map(lambda x: ... if torch.is_tensor(x) else x, examples[0][1:])
                text = " ".join(fault.split())[:250]
                yield WRONG, f"{function is unmarked=} {text} {shapes!s:.150} {options}"
                continue
            if function is unmarked and steps:
                together = all(x.batched and not x.how.startswith("by size") for x in steps)
                yield TOGETHER if together and len(steps) < len(examples) else APART, ""


def outcomes(place, samples, planted=None):
    op = op_db[place]
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        chosen = list(itertools.islice(op.sample_inputs("cpu", torch.float64), 10 * samples))
        return [
            x
            for sample in chosen[:: len(chosen) // samples + 1]
            for x in classify(op, sample, planted)
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--plant", type=float)
    parser.add_argument("--fuse", action="store_true", help="compile all, at once")
    options, names = parser.parse_args(), defaultdict(list)
    if unknown := set(options.names) - {op.name for op in op_db if is_repeatable(op)}:
        parser.error(f"op_db has no repeatable operator named {sorted(unknown)}")
    torch.set_num_threads(1)
    if options.fuse:
        thresholds.seconds_before_compiling, thresholds.kernel_nodes = 0, 1
    for place, op in enumerate(op_db):
        if is_repeatable(op) and (not options.names or op.name in options.names):
            # Each in a process of its own, as some of torch's kernels crash on sizes that misfit.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                try:
                    found = pool.submit(outcomes, place, options.samples, options.plant).result()
                except BrokenProcessPool:
                    found = [(CRASHED, "")]
            kinds = {outcome for outcome, _ in found}
            names[next((x for x in OUTCOMES if x in kinds), SKIPPED)].append(op.full_name)
            for why in [why for outcome, why in found if outcome == WRONG][:2]:
                print(f"{op.full_name}: {why}", flush=True)
    for outcome in OUTCOMES:
        print(f"\n{outcome}: {len(names[outcome])}\n  {' '.join(names[outcome])}")
    return int(bool(names[WRONG]))


if __name__ == "__main__":
    sys.exit(main())
