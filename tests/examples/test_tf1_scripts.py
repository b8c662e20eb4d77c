"""Scripts that import tensorflow run as they are, and go on from where they were killed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import treefold.graph as tf

SCRIPTS = Path(__file__).parents[2] / "examples" / "tf1"
PIPED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
PIPED["env"] = os.environ | {"OMP_NUM_THREADS": "1"}  # since other tests share the cores


def command(script, *flags):
    return [sys.executable, "-m", "treefold.compat", SCRIPTS / script, *map(str, flags)]


def run(*args):
    done = subprocess.run(command(*args), **PIPED, timeout=300)
    assert done.returncode == 0, done.stdout
    return done.stdout


def killed_at(sign, folder, *args):
    """The step of the checkpoint that it leaves."""
    with subprocess.Popen(command(*args), **PIPED) as process:
        try:
            assert any(re.search(sign, line) for line in process.stdout)
        finally:
            process.kill()
    return int(tf.train.latest_checkpoint(folder).rpartition("-")[2])


@pytest.mark.parametrize("script", ["text_cnn.py", "tree_lstm.py"])
def test_a_supervised_script_resumes_and_learns(script, tmp_path):
    flags = script, "--logdir", tmp_path, "--save_secs=0.05"
    step = killed_at("step 100:", tmp_path, *flags, "--steps=100000")
    output = run(*flags, f"--steps={step + 200}")
    assert step > 1 and f"starting at step {step}\n" in output
    accuracy = EventAccumulator(str(tmp_path)).Reload().Scalars("accuracy")[-1].value
    assert accuracy > 0.9 and f"accuracy {accuracy:.3f}" in output
    assert len([*tmp_path.glob("*.safetensors")]) <= 6  # five, and one if it was killed in saving


def test_a_plan_resumes_and_then_evaluates_and_infers(tmp_path):
    flags = "plan.py", "--logdir_base", tmp_path
    step = killed_at("epoch: +3 ", tmp_path / "rises/run_0/train", *flags, "--epochs=0")
    assert re.search(rf"epoch: +1 step: +{step + 8} ", run(*flags, "--epochs=12"))
    output = run(*flags, "--mode=eval", "--eval_interval_secs=0")
    assert float(re.search(r"accuracy: ([^\]]+)", output)[1]) > 0.9
    assert (
        len(re.findall(r"^\(\[", run(*flags, "--mode=infer", "--truncate_examples=5"), re.M)) == 5
    )


def test_imports_arguments_and_the_exit_status(tmp_path):
    (tmp_path / "helper.py").write_text("import tensorflow.compat.v1 as tf")
    (tmp_path / "script.py").write_text(
        """if True:
        import sys, helper, tensorflow as tf, treefold
        from tensorflow.contrib.rnn import LSTMCell
        from tensorflow.python.ops import array_ops, tensor_array_ops
        from tensorflow_fold.blocks import result_types
        from tensorflow_fold.public import loom
        tf.flags.DEFINE_string("log_dir", "mine", "Abseil has this one too.")
        assert helper.tf.zeros is array_ops.zeros is tf.compat.v1.zeros is treefold.graph.zeros
        assert loom.Loom is treefold.loom.Loom and tf.flags.FLAGS.__flags == {"log_dir": "mine"}
        try:
            from tensorflow.contrib.slim import conv2d
        except ImportError as error:
            sys.exit(len(sys.argv) + ("tf.layers" in str(error)))
        """,
        "utf-8-sig",
    )
    done = subprocess.run(command(tmp_path / "script.py", "a", "b"), **PIPED)
    assert (done.returncode, done.stdout) == (4, "")
