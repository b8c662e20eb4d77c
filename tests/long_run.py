"""Run the property tests on many more random programs than pytest could collect."""

import argparse
import gc
import math
import multiprocessing
import random
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from runpy import run_path

import pytest
import torch

import treefold.graph as tf
from treefold._tuning import thresholds

HERE = Path(__file__).parent
PLAIN, STATEFUL, SIZES, LOCKSTEP, BLOCKS, GRAPH = (
    run_path(str(HERE / folder / "test_properties.py"))
    for folder in (".", "right", "sizes", "lockstep", "blocks", "graph")
)
SOURCES = ["raw", "weaves", "pickled", "saved", "collated"]


def plain(seed, options, folder):
    number, kind = divmod(seed, 8)
    if kind < 2:
        test = PLAIN["test_batching_changes_neither_values_nor_gradients"]
        with pytest.MonkeyPatch.context() as patch:
            test(seed, SOURCES[number % 5], options, folder, patch)
    elif kind < 5:
        PLAIN["test_nor_with_lists_torch_calls_branches_loops_and_forks"](seed, kind - 2, options)
    elif kind < 7:
        PLAIN["test_nor_in_weaves_of_lists_and_torch_calls"](seed, options, folder)
    else:
        PLAIN["test_recycling_rows_without_gradients_changes_nothing"](seed, options)


def stateful(seed, options, folder):
    warnings.filterwarnings("ignore", category=UserWarning, append=True)  # about running as a loop
    test = STATEFUL["test_shared_state_seeds_and_changed_arguments_give_what_a_loop_gives"]
    test(seed, options)


def sizes(seed, options, folder):
    if seed % 4:
        SIZES["test_sizes_change_neither_values_nor_gradients"](seed, options)
    else:
        SIZES["test_nor_in_weaves_and_schedules"](seed // 4, options, folder)


def lockstep(seed, options, folder):
    warnings.filterwarnings("ignore", category=UserWarning, append=True)
    warnings.simplefilter("always", LOCKSTEP["ChaosWarning"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(thresholds, "loss_before_loop", math.inf)
        patch.setattr(thresholds, "lockstep_dearness", math.inf)
        patch.setattr(thresholds, "is_strict", True)
        # Recording the first batch takes longer than all the rest, so most programs skip it.
        patch.setattr(thresholds, "is_lockstep_first", seed % 16 > 0)
        LOCKSTEP["check_stream" if seed % 16 == 1 else "check"](seed, folder)


def blocks(seed, options, folder):
    with tf.Graph().as_default(), tf.Session() as session:
        test = BLOCKS["test_a_random_block_agrees_with_its_interpreter_in_both_worlds"]
        test(seed, session, options)


def graph(seed, options, folder):
    with tf.Graph().as_default(), tf.Session() as session:
        GRAPH["test_a_random_graph_agrees_with_torch"](seed, session)


COUNTS = {
    plain: 20_000,
    stateful: 10_000,
    sizes: 5_000,
    lockstep: 100_000,
    blocks: 15_000,
    graph: 50_000,
}


def choose_thresholds(seed, patch):
    """Send one program in three down the paths meant for large batches. The rest keep the defaults.

    The choice is drawn, because the tests already vary their options by the seed's remainders.
    """
    generator = random.Random(f"thresholds {seed}")
    if generator.randrange(3) == 0:
        patch.setattr(thresholds, "shortcut_calls", generator.randint(1, 3))
        patch.setattr(thresholds, "shortcut_torch_calls", generator.randint(1, 4))
        patch.setattr(thresholds, "recycled_numbers", 0)
        patch.setattr(thresholds, "deferred_weight", 0)
        patch.setattr(thresholds, "matcher_calls", generator.randint(1, 2))
        patch.setattr(thresholds, "message_numbers", 0)
        patch.setattr(thresholds, "carried_numbers", 1)
        patch.setattr(thresholds, "loss_before_loop", math.inf)


def run(task, fuse):
    """The front end's name, and a report if it failed."""
    front_end, seed = task
    gc.collect()
    gc.freeze()  # or each full collection would go through all that earlier programs have cached
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            warnings.catch_warnings(),
            pytest.MonkeyPatch.context() as patch,
        ):
            choose_thresholds(seed, patch)
            if fuse:
                patch.setattr(thresholds, "seconds_before_compiling", 0)
                patch.setattr(thresholds, "kernel_nodes", 1)
            warnings.filterwarnings("error", ".*(compiler failed|other values)")
            front_end(
                seed, {"fuse": (fuse and seed % 3 > 0) or None, "trace": seed % 7 > 0}, Path(folder)
            )
    except Exception:
        return front_end.__name__, f"{front_end.__name__}, seed {seed}\n{traceback.format_exc()}"
    return front_end.__name__, None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for x, count in COUNTS.items():
        parser.add_argument(f"--{x.__name__}", type=int, default=count, help=f"programs ({count})")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--fuse", action="store_true", help="compile all, at once")
    parser.add_argument("--processes", type=int, help="(one for each processor)")
    options = parser.parse_args()
    counts = {x: getattr(options, x.__name__) for x in COUNTS}
    tasks = [(x, i) for x, count in counts.items() for i in range(count)]
    tasks.sort(key=lambda task: task[1] / counts[task[0]])  # so that all advance together
    tasks = [(x, options.first_seed + i) for x, i in tasks]
    done, failures = Counter(), 0
    gc.set_threshold(50_000)  # or collections would take an eighth of the time
    chunk = 1 if options.fuse else 50
    # What is frozen is never freed, so each process lasts only so long.
    with multiprocessing.Pool(options.processes, maxtasksperchild=2500 // chunk) as pool:
        for name, report in pool.imap_unordered(partial(run, fuse=options.fuse), tasks, chunk):
            done[name] += 1
            failures += bool(report)
            if report or done.total() % max(len(tasks) // 50, 1) == 0:
                print(report or dict(done), flush=True)
    print(f"{done.total()} programs, {failures} failed: {dict(done)}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
