"""The options of a plan, as a dict or as flags, and the optimizer that they describe."""

import ast
import inspect
import re
import tempfile
from collections.abc import Callable, Collection, Mapping
from typing import Any

import treefold.graph as tf
from treefold.graph._core.tensor import TensorLike

CLUSTER = {"master": "", "task": 0, "ps_tasks": 0, "worker_replicas": 1, "num_dequeuers": 0}
_OPTIONS: dict[str, tuple[Any, str]] = {
    "mode": ("train", "train, eval or infer"),
    "logdir_base": (tempfile.gettempdir(), "the folder for all plans"),
    "plan_name": ("plan", "the folder of this plan"),
    "run_id": (0, "which run; in training, -1 takes the first unused one"),
    "batch_size": (128, "examples in a batch"),
    "epochs": (20, "passes over the examples; 0 has no end"),
    "batches_per_epoch": (1000, "for a compiler with an input_tensor"),
    "truncate_examples": (0, "use only so many examples; 0 uses all"),
    "optimizer_spec": ("", "such as optimizer=adagrad,learning_rate=0.1"),
    "learning_rate_decay_spec": ("", "such as algorithm=exponential_decay,decay_rate=0.9"),
    "learning_rate_decay_steps": (10_000, "the decay's decay_steps"),
    "save_summaries_secs": (120, "between summaries; 0 writes none"),
    "save_model_secs": (120, "between checkpoints"),
    "eval_interval_secs": (120, "between looks for a new checkpoint; 0 evaluates once"),
    "save_best": (True, "in evaluation, keep the checkpoint with the lowest loss"),
    "infer_from": ("train", "the mode whose checkpoint inference takes"),
    "num_multiprocess_processes": (0, "workers that record examples"),
    "debug": (False, "has no effect"),
    "queue_capacity": (0, "has no effect"),
    **{name: (x, "for clusters, which are left out") for name, x in CLUSTER.items()},
}
_OPTIMIZERS = "Adadelta Adagrad AdagradDA Adam Ftrl GradientDescent Momentum RMSProp"
_DECAYS = (
    "exponential_decay inverse_time_decay natural_exp_decay piecewise_constant polynomial_decay"
)


def plan_default_params() -> dict[str, Any]:
    """List each option of `Plan.create_from_params`, with its default.

    Returns:
        A new dict from the options' names to their defaults.

    Examples:
        >>> params = td.plan_default_params()
        >>> params["mode"], params["batch_size"], params["epochs"]
        ('train', 128, 20)
    """
    return {name: default for name, (default, _) in _OPTIONS.items()}


def define_plan_flags(
    default_plan_name: str = "plan", blacklist: Collection[str] | None = None
) -> None:
    """Define a command-line flag for each option of a plan, for `Plan.create_from_flags`.

    Args:
        default_plan_name: The default of `--plan_name`.
        blacklist: The names of options to define no flag for.

    Examples:
        >>> td.define_plan_flags(blacklist=["epochs"])
        >>> "batch_size" in tf.flags.FLAGS, "epochs" in tf.flags.FLAGS
        (True, False)
        >>> for name in td.plan_default_params().keys() - {"epochs"}:  # remove them again
        ...     delattr(tf.flags.FLAGS, name)
    """
    kinds = {str: "string", int: "integer", bool: "boolean"}
    for name, (default, meaning) in _OPTIONS.items():
        if name not in (blacklist or ()):
            define = getattr(tf.flags, f"DEFINE_{kinds[type(default)]}")
            define(name, default_plan_name if name == "plan_name" else default, meaning)


def parse_spec(spec: str) -> dict[str, Any]:
    """Read options from a string such as that of `--optimizer_spec`.

    Args:
        spec: Text of the form `key=value,...`.

    Returns:
        A dict. A value is a Python literal, or else stays a string.

    Raises:
        ValueError: A key or a value is missing, or a key comes twice.

    Examples:
        >>> td.parse_spec("optimizer=adam,beta1=0.5,boundaries=[1,2]")
        {'optimizer': 'adam', 'beta1': 0.5, 'boundaries': [1, 2]}
    """
    found: dict[str, Any] = {}
    for pair in re.findall(r"""(?:\[[^\]]*\]|"[^"]*"|'[^']*'|[^,])+|^,""", spec):
        key, _, text = pair.partition("=")
        if not (key and text.strip()) or key in found:
            raise ValueError(f"{spec!r} must have key=value for each key, once, and not {pair!r}")
        try:
            found[key] = ast.literal_eval(text.strip())
        except (ValueError, SyntaxError):
            found[key] = text
    return found


def build_learning_rate_decay_from_params(
    learning_rate_decay_params: Mapping[str, object],
    global_step: TensorLike,
    learning_rate: "TensorLike | None",
) -> tf.Tensor:
    """Make a decaying learning rate from the name of a decay and its arguments.

    Args:
        learning_rate_decay_params: The `algorithm`, a decay of `tf.train`, and its arguments.
        global_step: The number of steps taken.
        learning_rate: The rate at step 0, which only `piecewise_constant` does without.

    Returns:
        The rate at `global_step`.

    Raises:
        ValueError: The algorithm is unknown, or an argument is unknown or missing.

    Examples:
        >>> decay = {"algorithm": "exponential_decay", "decay_steps": 1, "decay_rate": 0.5}
        >>> float(sess.run(td.blocks.build_learning_rate_decay_from_params(decay, 2, 1.0)))
        0.25
    """
    decay = dict(learning_rate_decay_params)
    if (algorithm := str(decay.pop("algorithm", None))) not in _DECAYS.split():
        raise ValueError(f"the decay's algorithm must be one of {_DECAYS}, not {algorithm}")
    if algorithm == "piecewise_constant":
        decay.setdefault("x", global_step)
    elif decay.setdefault("learning_rate", learning_rate) is None:
        raise ValueError(f"{algorithm} needs a learning_rate")
    else:
        decay.setdefault("global_step", global_step)
    rate: tf.Tensor = _checked_call(getattr(tf.train, algorithm), decay)
    return rate


def build_optimizer_from_params(
    optimizer: str = "adam",
    global_step: Any = None,
    learning_rate_decay_params: dict[str, Any] | None = None,
    **kwargs: Any,
) -> tf.train.Optimizer:
    """Make an optimizer of `tf.train` from its name and its arguments.

    Args:
        optimizer: The class's name without `Optimizer`. Case and underscores do not matter.
        global_step: The step for AdagradDA, and for a decay, which by default takes the graph's.
        learning_rate_decay_params: The `algorithm`, which names a decay of `tf.train`, and that
            one's arguments.
        **kwargs: The optimizer's arguments.

    Returns:
        The optimizer.

    Raises:
        ValueError: A name is unknown, or an argument is unknown or missing.

    Examples:
        >>> type(td.build_optimizer_from_params("gradient_descent", learning_rate=0.1)).__name__
        'GradientDescentOptimizer'
    """
    names = {name.lower(): name for name in _OPTIMIZERS.split()}
    if (name := names.get(optimizer.lower().replace("_", ""))) is None:
        raise ValueError(f"the optimizer must be one of {', '.join(names)}, not {optimizer!r}")
    make = getattr(tf.train, f"{name}Optimizer")
    if decay := learning_rate_decay_params:
        step = tf.train.get_or_create_global_step() if global_step is None else global_step
        default = inspect.signature(make).parameters["learning_rate"].default
        rate = kwargs.get("learning_rate", None if default is inspect.Parameter.empty else default)
        kwargs["learning_rate"] = build_learning_rate_decay_from_params(decay, step, rate)
    if name == "AdagradDA" and global_step is not None:
        kwargs["global_step"] = global_step
    made: tf.train.Optimizer = _checked_call(make, kwargs)
    return made


def _checked_call(function: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    try:
        inspect.signature(function).bind(**{k: x for k, x in kwargs.items() if k != "use_locking"})
    except TypeError as error:
        raise ValueError(f"{function.__name__}: {error}") from None
    return function(**kwargs)
