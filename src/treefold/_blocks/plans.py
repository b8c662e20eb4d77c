"""Fold's ready-made loops, which train or evaluate a compiled block, or infer with it."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import count, islice, tee
from typing import Any, ClassVar

import numpy as np

import treefold.graph as tf
from treefold._blocks import plan_options as options
from treefold._blocks.utilities import epochs, group_by_batches


class Plan:
    """The base of the plans, which are ready-made loops to train, evaluate or infer.

    Set its attributes, call `finalize_stats`, and `run` it. `create_from_params` sets those that
    are options, and calls `finalize_stats`.

    Attributes:
        compiler: The model's `Compiler`.
        examples: An iterable of its inputs.
        batch_size: The number of examples in a batch.
        losses: A dict of floating-point tensors, all of whose numbers add up to the loss.
        metrics: A dict of tensors. An evaluation reports each entry's mean over the batches.
        logdir: The folder for this plan's checkpoints and summaries, or None.
        save_summaries_secs: The seconds between summaries of training. 0 turns all summaries off.
        num_multiprocess_processes: The number of workers that record examples; 0 starts none.
        print_file: Where progress is printed, or None; by default standard output.
        should_stop: Called after each epoch or look for a checkpoint. True ends the run.
        report_loss: Called with the step and the loss per example, after each epoch of a
            `TrainPlan` or checkpoint of an `EvalPlan`.
        report_done: Called when the run has ended.

    Examples:
        >>> def setup(plan):
        ...     plan.compiler, plan.examples = td.Compiler.create(td.Scalar()), [1, 3]
        ...     plan.losses["error"] = (plan.compiler.output_tensors[0] - tf.Variable(0.0)) ** 2
        >>> plan = td.Plan.create_from_params(setup, {"logdir_base": "logs"})
        >>> type(plan).__name__, plan.logdir
        ('TrainPlan', 'logs/plan/run_0/train')
    """

    mode_keys = tf.contrib.learn.ModeKeys
    mode: ClassVar[str]
    _required: ClassVar[tuple[str, ...]] = ("compiler", "examples", "batch_size")

    def __init__(self) -> None:
        self.compiler: Any = None
        self.examples: Any = None
        self.batch_size: Any = 10_000
        self.losses: dict[str, Any] = {}
        self.metrics: dict[str, Any] = {}
        self.logdir: Any = None
        self.rundir: Any = None
        self.plandir: Any = None
        self.loss_total: Any = None
        self.summaries: Any = None
        self.print_file: Any = sys.stdout
        self.should_stop: Callable[[], bool] = lambda: False
        self.report_loss: Callable[[int, float], Any] = lambda step, loss: None
        self.report_done: Callable[[], Any] = lambda: None
        self.save_summaries_secs = self.num_multiprocess_processes = 0
        self.is_chief_trainer, self.has_finalized_stats = self.mode == "train", False
        self.global_step = tf.train.get_or_create_global_step()

    @staticmethod
    def create(mode: str) -> "Plan":
        """Make an empty plan in the default graph.

        Args:
            mode: `"train"`, `"eval"` or `"infer"`.

        Returns:
            A `TrainPlan`, an `EvalPlan` or an `InferPlan`.

        Raises:
            ValueError: The mode is none of these.
        """
        for kind in (TrainPlan, EvalPlan, InferPlan):
            if kind.mode == mode:
                return kind()
        raise ValueError(f"the mode must be 'train', 'eval' or 'infer', not {mode!r}")

    @staticmethod
    def create_from_flags(setup_plan_fn: Callable[[Any], Any]) -> "Plan":
        """Call `create_from_params` with the flags of `define_plan_flags`.

        Args:
            setup_plan_fn: Called with the plan, to give it its model and examples.

        Returns:
            A plan that is ready to run.
        """
        defaults = options.plan_default_params().items()
        params = {name: getattr(tf.flags.FLAGS, name, x) for name, x in defaults}
        return Plan.create_from_params(setup_plan_fn, params)

    @staticmethod
    def create_from_params(
        setup_plan_fn: Callable[[Any], Any], params: Mapping[str, Any]
    ) -> "Plan":
        """Make a plan from options. In training, they give the `train_op` unless the setup does.

        Args:
            setup_plan_fn: Called with the plan, to give it its model and examples.
            params: The options that differ from `plan_default_params()`.

        Returns:
            A plan that is ready to run.

        Raises:
            ValueError: The mode or an optimizer's spec is invalid, an option for clusters is set,
                or `run_id` is negative outside training.
        """
        params = options.plan_default_params() | dict(params)
        if changed := [name for name, x in options.CLUSTER.items() if params[name] != x]:
            raise ValueError(f"a plan runs on one machine, so leave {changed[0]} at its default")
        plan: Any = Plan.create(params["mode"])
        for name in vars(plan).keys() & params.keys():
            setattr(plan, name, params[name])
        plan.plandir, run = (
            os.path.join(params["logdir_base"], params["plan_name"]),
            params["run_id"],
        )
        if run < 0:
            if plan.mode != "train":
                raise ValueError("only training can take the first unused run_id")
            run = next(n for n in count() if not os.path.exists(f"{plan.plandir}/run_{n}"))
        plan.rundir = os.path.join(plan.plandir, f"run_{run}")
        plan.logdir = os.path.join(
            plan.rundir, params["infer_from"] if plan.mode == "infer" else plan.mode
        )
        if plan.mode == "eval":
            plan.logdir_restore = os.path.join(plan.rundir, "train")
        setup_plan_fn(plan)
        for name in ("examples", "dev_examples") if params["truncate_examples"] else ():
            if getattr(plan, name, None) is not None:
                setattr(plan, name, islice(getattr(plan, name), params["truncate_examples"]))
        plan.finalize_stats()
        if plan.mode == "train" and plan.train_op is None and plan.losses:
            decay = options.parse_spec(params["learning_rate_decay_spec"])
            if decay and decay.get("algorithm") != "piecewise_constant":
                decay.setdefault("decay_steps", params["learning_rate_decay_steps"])
            given = options.parse_spec(params["optimizer_spec"])
            optimizer = options.build_optimizer_from_params(
                global_step=plan.global_step, learning_rate_decay_params=decay, **given
            )
            plan.train_op = optimizer.minimize(plan.loss_total, plan.global_step)
        return plan  # type: ignore[no-any-return]

    def init_loom(self, **kwargs: Any) -> None:
        """Call the compiler's method of this name."""
        self.compiler.init_loom(**kwargs)

    def finalize_stats(self) -> None:
        """Make `loss_total`, the sum of all numbers in the losses, and the summaries.

        Raises:
            RuntimeError: It was called already.
            TypeError: A loss is not floating point.
        """
        if self.has_finalized_stats:
            raise RuntimeError("finalize_stats has been called already")
        losses = {name: tf.convert_to_tensor(x) for name, x in self.losses.items()}
        if odd := [name for name, x in losses.items() if not x.dtype.is_floating]:
            raise TypeError(f"the loss {odd[0]!r} must be floating point")
        sums = {name: tf.reduce_sum(x) for name, x in losses.items()}
        if sums:
            dtype = next(iter(sums.values())).dtype
            self.loss_total = tf.add_n([tf.cast(x, dtype) for x in sums.values()])
        if self.save_summaries_secs:
            for name, x in (sums | self.metrics).items():
                is_scalar = tf.convert_to_tensor(x).shape.ndims == 0
                (tf.summary.scalar if is_scalar else tf.summary.histogram)(name, x)
            self.summaries = tf.summary.merge_all()
        self.has_finalized_stats = True

    def assert_runnable(self) -> None:
        """Raise a `ValueError` for a missing attribute, or a `RuntimeError` for missing stats."""
        for name in self._required:
            x = getattr(self, name)
            is_fed = name != "examples" or self.compiler._loom.examples is None
            is_empty = name != "examples" and isinstance(x, dict | list | tuple | int) and not x
            if is_fed and (x is None or is_empty):
                raise ValueError(f"a plan in {self.mode} mode needs {name}")
        if (self.losses or self.metrics) and not self.has_finalized_stats:
            raise RuntimeError("call finalize_stats before running the plan")

    def create_supervisor(self) -> tf.train.Supervisor:
        """Make a `Supervisor` that restores from `logdir`, and leaves saving to the plan."""
        graph = self.global_step.graph
        return tf.train.Supervisor(graph, logdir=self.logdir, summary_op=None, save_model_secs=0)

    def run(self, supervisor: Any = None, session: Any = None) -> None:
        """Run the plan to its end.

        Args:
            supervisor: By default that of `create_supervisor`.
            session: By default a new one, which has the newest checkpoint.

        Raises:
            ValueError: An attribute is missing, or there is nothing to train on or evaluate.
            RuntimeError: There are losses or metrics, and `finalize_stats` has not been called.
        """
        self.assert_runnable()
        with ExitStack() as stack:
            stack.enter_context(self.global_step.graph.as_default())
            supervisor = supervisor or self.create_supervisor()
            if self.num_multiprocess_processes:
                stack.enter_context(
                    self.compiler.multiprocessing_pool(self.num_multiprocess_processes)
                )
            self._run(supervisor, session or stack.enter_context(supervisor.managed_session()))
        self.report_done()

    def log_and_print(self, message: str) -> None:
        """Log a message, and print it to `print_file` if there is one."""
        tf.logging.info(message)
        if self.print_file:
            print(message, file=self.print_file, flush=True)

    def _run(self, supervisor: Any, session: Any) -> None:
        raise NotImplementedError

    def _stops(self, supervisor: Any) -> bool:
        return bool(supervisor.should_stop() or self.should_stop())

    def _batches(self, examples: Iterable[Any]) -> list[list[Any]]:
        return list(group_by_batches(self.compiler.build_loom_inputs(examples), self.batch_size))

    def _evaluate(
        self, supervisor: Any, session: Any, batches: list[list[Any]], prefix: str
    ) -> float:
        """Report the loss for each example, which is returned, and the metrics' means."""
        if not batches:
            raise ValueError("there are no examples to evaluate on")
        fetches, key = [self.loss_total, self.metrics], self.compiler.loom_input_tensor
        losses, metrics = zip(*[session.run(fetches, {key: x}) for x in batches], strict=True)
        sizes, step = list(map(len, batches)), session.run(self.global_step)
        loss = float(np.sum(losses, dtype=float)) / sum(sizes)
        found = [("loss", loss)]
        for name in self.metrics:
            values = [x[name] for x in metrics]
            if len(set(map(np.shape, values))) > 1:
                raise ValueError(
                    f"the metric {name!r} has another shape in each batch, so it has no mean. "
                    "If it has a row for each example, apply tf.reduce_mean."
                )
            means = np.ndenumerate(np.average(values, axis=0, weights=sizes))
            found += [(name + "".join(f"[{i}]" for i in index), float(x)) for index, x in means]
        shown = " ".join(f"{name}: {x:.3e}" for name, x in found)
        self.log_and_print(f"step:{step:8d} {prefix}[{shown}]")
        if self.save_summaries_secs and supervisor.summary_writer:
            values = [{"tag": f"{prefix}/{name}", "simple_value": x} for name, x in found]
            supervisor.summary_computed(session, tf.Summary(value=values), step)
        return loss

    def _save(self, supervisor: Any, session: Any) -> None:
        if supervisor.save_path:
            supervisor.saver.save(session, supervisor.save_path, self.global_step)


class TrainPlan(Plan):
    """A plan that runs `train_op` on each batch.

    With `dev_examples`, it saves only the best model so far. It needs `compiler`, `batch_size`,
    `losses`, `train_op`, and `examples` unless the compiler has an `input_tensor`.

    Attributes:
        train_op: The operation that takes one step.
        train_feeds: More feeds for the steps of training only, such as a rate of dropout.
        dev_examples: Examples to evaluate on after each epoch, or None.
        epochs: The number of passes over the examples. None or 0 has no end.
        exact_batch_sizes: Drop an epoch's last batch if it is shorter.
        batches_per_epoch: The length of an epoch when there are no `examples`.
        save_model_secs: The seconds between checkpoints, without `dev_examples`. With 0 it saves
            only at the end.

    Examples:
        >>> def setup(plan):
        ...     plan.compiler, plan.examples = td.Compiler.create(td.Scalar()), [1, 3]
        ...     plan.losses["error"] = (plan.compiler.output_tensors[0] - tf.Variable(0.0)) ** 2
        >>> td.Plan.create_from_params(setup, {"logdir_base": "logs", "epochs": 2}).run()
        epoch:    1 step:       1 train[loss: 5.000e+00]
        epoch:    2 step:       2 train[loss: 4.996e+00]
    """

    mode, _required = "train", (*Plan._required, "losses", "train_op")

    def __init__(self) -> None:
        super().__init__()
        self.batch_size = None
        self.train_op: Any = None
        self.train_feeds: dict[Any, Any] = {}
        self.dev_examples: Any = None
        self.epochs: int | None = None
        self.exact_batch_sizes, self.batches_per_epoch, self.save_model_secs = False, 1000, 120

    def _epochs(self) -> Iterator[Iterable[tuple[int, dict[Any, Any]]]]:
        """For each batch of each epoch, its size and its feed."""
        if self.examples is None:
            for _ in islice(count(), self.epochs or None):
                yield [(self.batch_size, {})] * self.batches_per_epoch
            return
        for epoch in epochs(self.compiler.build_loom_inputs(self.examples), self.epochs):
            batches = group_by_batches(epoch, self.batch_size, self.exact_batch_sizes)
            yield ((len(x), {self.compiler.loom_input_tensor: x}) for x in batches)

    def _run(self, supervisor: Any, session: Any) -> None:
        dev, best = self.dev_examples is not None and self._batches(self.dev_examples), np.inf
        if dev and session.run(self.global_step):  # the checkpoint that it goes on from
            best = self._evaluate(supervisor, session, dev, "dev")
        self._saved, self._summarised = time.monotonic(), -np.inf
        for number, batches in enumerate(self._epochs(), 1):
            total, size = 0.0, 0
            for examples, feeds in batches:
                total, size = total + self._step(supervisor, session, feeds), size + examples
                if not dev and 0 < self.save_model_secs <= time.monotonic() - self._saved:
                    self._save(supervisor, session)
                    self._saved = time.monotonic()
            if not size:
                raise ValueError("there are no examples, or too few for one exact batch")
            step = int(session.run(self.global_step))
            self.log_and_print(f"epoch:{number:5d} step:{step:8d} train[loss: {total / size:.3e}]")
            self.report_loss(step, total / size)
            if dev and (loss := self._evaluate(supervisor, session, dev, "dev")) < best:
                best = loss
                self._save(supervisor, session)
            if self._stops(supervisor):
                break
        if not dev:
            self._save(supervisor, session)

    def _step(self, supervisor: Any, session: Any, feeds: dict[Any, Any]) -> float:
        is_due = time.monotonic() - self._summarised >= self.save_summaries_secs
        wanted = [self.summaries] * bool(is_due and self.summaries is not None and self.logdir)
        fetches = [self.loss_total, self.train_op, *wanted]
        loss, _, *summaries = session.run(fetches, self.train_feeds | feeds)
        for summary in summaries:
            supervisor.summary_computed(session, summary)
            self._summarised = time.monotonic()
        return float(loss)


class EvalPlan(Plan):
    """A plan that reports on the checkpoint in `logdir_restore`: once, or on each new one.

    It needs `compiler`, `examples`, `batch_size`, `losses` and `logdir_restore`.

    Attributes:
        logdir_restore: The folder that training saves in.
        eval_interval_secs: The seconds between looks for a checkpoint. None or 0 evaluates once.
        save_best: Save the model with the lowest loss so far in `logdir`.

    Examples:
        >>> def setup(plan):
        ...     plan.compiler, plan.examples = td.Compiler.create(td.Scalar()), [1, 3]
        ...     plan.losses["error"] = plan.compiler.output_tensors[0] ** 2
        ...     sess.run(plan.global_step.initializer)  # this save stands in for training
        ...     tf.train.Saver().save(sess, f"{plan.logdir_restore}/model")
        >>> params = {"mode": "eval", "logdir_base": "logs", "eval_interval_secs": 0}
        >>> td.Plan.create_from_params(setup, params).run()
        step:       0 eval[loss: 5.000e+00]
    """

    mode, _required = "eval", (*Plan._required, "losses")

    def __init__(self) -> None:
        super().__init__()
        self.logdir_restore: Any = None
        self.eval_interval_secs: float | None = None
        self.save_best = False

    def assert_runnable(self) -> None:
        """Check the plan as `Plan` does, and raise a `ValueError` without `logdir_restore`."""
        if not self.logdir_restore:
            raise ValueError("a plan in eval mode needs logdir_restore")
        super().assert_runnable()

    def _run(self, supervisor: Any, session: Any) -> None:
        batches, best, seen = self._batches(self.examples), np.inf, None
        if self.save_best and self.logdir and tf.train.latest_checkpoint(self.logdir):
            best = self._evaluate(supervisor, session, batches, "best")
        while True:
            if path := tf.train.latest_checkpoint(self.logdir_restore):
                supervisor.saver.restore(session, path)
                if (step := int(session.run(self.global_step))) != seen:
                    seen, loss = step, self._evaluate(supervisor, session, batches, "eval")
                    self.report_loss(step, loss)
                    if self.save_best and loss < best:
                        best = loss
                        self._save(supervisor, session)
            elif not self.eval_interval_secs:
                raise ValueError(f"there is no checkpoint in {self.logdir_restore}")
            if not self.eval_interval_secs or self._stops(supervisor):
                return
            time.sleep(self.eval_interval_secs)


class InferPlan(Plan):
    """A plan that gives `results_fn` an iterable with each example's rows of `outputs`.

    It needs `compiler`, `examples`, `batch_size` and `outputs`.

    Attributes:
        outputs: A tensor, or a list or tuple of them, each with one row per example.
        key_fn: If set, each result is `(key_fn(example), rows)` and not just the tuple of rows.
        results_fn: Called once with the results, in order. By default it prints them.
        chunk_size: Has no effect.

    Examples:
        >>> def setup(plan):
        ...     plan.compiler, plan.examples = td.Compiler.create(td.Scalar()), [1, 3]
        ...     plan.outputs, plan.key_fn = [plan.compiler.output_tensors[0] * 2], str
        ...     plan.results_fn = lambda results: print({key: float(y) for key, (y,) in results})
        >>> td.Plan.create_from_params(setup, {"mode": "infer", "logdir_base": "logs"}).run()
        {'1': 2.0, '3': 6.0}
    """

    mode, _required = "infer", (*Plan._required, "outputs", "results_fn")

    def __init__(self) -> None:
        super().__init__()
        self.outputs: Any = None
        self.key_fn: Callable[[Any], Any] | None = None
        self.results_fn: Callable[[Iterable[Any]], Any] = self._print_all
        self.chunk_size = 100

    def _print_all(self, results: Iterable[Any]) -> None:
        for result in results:
            print(result, file=self.print_file)

    def _run(self, supervisor: Any, session: Any) -> None:
        if self.logdir and not tf.train.latest_checkpoint(self.logdir):
            tf.logging.warning("There is no checkpoint in %s to infer from.", self.logdir)
        examples, keyed = tee(self.examples) if self.key_fn else (self.examples, ())
        inputs = self.compiler.build_loom_input_batched(examples, self.batch_size, ordered=True)
        key = self.compiler.loom_input_tensor
        outputs = [self.outputs] if isinstance(self.outputs, tf.Tensor) else list(self.outputs)
        rows = (row for x in inputs for row in zip(*session.run(outputs, {key: x}), strict=True))
        self.results_fn(zip(map(self.key_fn, keyed), rows, strict=True) if self.key_fn else rows)
