"""Fold's plans, on a model of one weight."""

import pytest

import treefold as td
import treefold.graph as tf


def run(folder, mode, examples=(1, 2, 3), change=None, **params):
    """What the plan reports."""
    reports = []

    def setup(plan):
        w = tf.get_variable("w", initializer=1.0)
        plan.compiler, plan.examples = td.Compiler.create(td.Scalar()), iter(examples)
        plan.losses["loss"] = w * plan.compiler.output_tensors[0]
        plan.metrics["mean"] = tf.reduce_mean(plan.losses["loss"])
        plan.outputs, plan.key_fn, plan.results_fn = [plan.losses["loss"]], str, reports.extend
        plan.report_loss = lambda step, loss: reports.append((step, loss))
        vars(plan).update(change or {})

    spec = "optimizer=gradient_descent,learning_rate=1"
    usual = {"batch_size": 3, "epochs": 2, "optimizer_spec": spec, "eval_interval_secs": 0}
    with tf.Graph().as_default():
        params = usual | {"logdir_base": str(folder), "mode": mode} | params
        td.Plan.create_from_params(setup, params).run()
    return reports


def test_training_goes_on_and_the_other_modes_take_its_checkpoint(tmp_path):
    with pytest.raises(ValueError, match="no checkpoint"):
        run(tmp_path, "eval")
    assert run(tmp_path, "train") == [(1, 2), (2, -10)]
    assert run(tmp_path, "train", epochs=1) == [(3, -22)]
    assert run(tmp_path, "eval", batch_size=2) == [(3, -34)]
    assert run(tmp_path, "infer", [2, 1], infer_from="eval") == [("2", (-34,)), ("1", (-17,))]
    assert run(tmp_path, "train", run_id=-1, truncate_examples=1) == [(1, 1), (2, 0)]


def test_only_the_best_model_on_the_dev_examples_is_saved(tmp_path):
    for _ in range(2):
        run(tmp_path, "train", change={"dev_examples": [-1]})
        assert tf.train.latest_checkpoint(tmp_path / "plan/run_0/train").endswith("-1")


def test_a_decay_exact_batches_and_stopping(tmp_path):
    decay = "algorithm=piecewise_constant,boundaries=[0],values=[1.0,0.0]"
    stops = iter([False, False, True]).__next__
    change = {"exact_batch_sizes": True, "should_stop": stops}
    options = {"batch_size": 2, "epochs": 0, "learning_rate_decay_spec": decay}
    assert run(tmp_path, "train", [1] * 3, change, **options) == [(1, 1), (2, -1), (3, -1)]


@pytest.mark.parametrize("spec", ["a", "a=", "a=1,a=2", ",", "=1"])
def test_a_bad_spec_is_refused(spec):
    with pytest.raises(ValueError, match="key=value"):
        td.parse_spec(spec)


@pytest.mark.parametrize("spec", ["optimizer=sgd", "optimizer=momentum,learning_rate=1", "rate=1"])
def test_a_bad_optimizer_is_refused(spec):
    with pytest.raises(ValueError):
        td.build_optimizer_from_params(**td.parse_spec(spec))
