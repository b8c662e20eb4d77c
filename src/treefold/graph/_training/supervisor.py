"""Open a session that goes on from the last checkpoint, and save and summarise as it runs.

That happens between runs and not on a thread, so a checkpoint never holds half a step.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from treefold.graph import logging, summary
from treefold.graph._core.graph import Graph, get_default_graph
from treefold.graph._state.session import Session
from treefold.graph._state.variables import (
    global_variables,
    global_variables_initializer,
    local_variables_initializer,
)
from treefold.graph._training.global_step import get_global_step
from treefold.graph._training.saver import PathLike, Saver, get_checkpoint_state
from treefold.graph.errors import InvalidArgumentError, OutOfRangeError


class Supervisor:
    """Opens a session that goes on from the last checkpoint, and saves and summarises as it runs.

    That happens between runs, and not on a thread. None for `saver`, `summary_op` or
    `summary_writer` turns that off, as 0 seconds does.

    Args:
        graph: The graph to run; by default the default one.
        is_chief: Must be true.
        init_op: Run if there is no checkpoint; by default it initialises the global variables.
        init_feed_dict: The feed for `init_op`.
        local_init_op: Run in each new session; by default it initialises the local variables.
        logdir: The folder for checkpoints and summaries. Without it, none are written unasked.
        summary_op: The summary to write; by default all summaries, merged.
        saver: By default a `Saver` of the global variables.
        global_step: Numbers the checkpoints and summaries; by default the graph's.
        save_summaries_secs: The seconds between summaries.
        save_model_secs: The seconds between checkpoints.
        checkpoint_basename: The name of the checkpoints in `logdir`.
        summary_writer: By default a `FileWriter` for `logdir`.
        init_fn: Called with the session after `init_op`, if there is no checkpoint.
        ready_op: Ignored.
        recovery_wait_secs: The seconds between looks for a checkpoint that it waits for.
        stop_grace_secs: Ignored.

    Raises:
        ValueError: `is_chief` is false.

    Examples:
        >>> grow = tf.Variable(0).assign_add(1)
        >>> for _ in range(2):  # the second session goes on from the first one's checkpoint
        ...     with tf.train.Supervisor(logdir="run").managed_session() as session:
        ...         print(session.run(grow))
        1
        2
    """

    USE_DEFAULT: Any = 0

    def __init__(
        self,
        graph: Graph | None = None,
        *,
        is_chief: bool = True,
        init_op: Any = USE_DEFAULT,
        init_feed_dict: Any = None,
        local_init_op: Any = USE_DEFAULT,
        logdir: PathLike | None = None,
        summary_op: Any = USE_DEFAULT,
        saver: Any = USE_DEFAULT,
        global_step: Any = USE_DEFAULT,
        save_summaries_secs: float | None = 120,
        save_model_secs: float | None = 600,
        checkpoint_basename: str = "model.ckpt",
        summary_writer: Any = USE_DEFAULT,
        init_fn: Callable[[Session], Any] | None = None,
        ready_op: Any = None,
        recovery_wait_secs: float = 0,
        stop_grace_secs: float = 0,
    ) -> None:
        def given_or(given: Any, default: Callable[[], Any]) -> Any:
            return default() if given is Supervisor.USE_DEFAULT else given

        if not is_chief:
            raise ValueError("sessions run in this process, so is_chief must be true")
        self._graph, self._logdir = graph or get_default_graph(), logdir
        with self._graph.as_default():
            self.init_op = given_or(init_op, global_variables_initializer)
            self._local_init_op = given_or(local_init_op, local_variables_initializer)
            self.saver = given_or(saver, lambda: Saver() if global_variables() else None)
            self.summary_op = given_or(summary_op, summary.merge_all)
            self.global_step = given_or(global_step, get_global_step)
        if summary_writer is not Supervisor.USE_DEFAULT:
            self.summary_writer = summary_writer
        self.is_chief, self.init_feed_dict, self._init_fn = True, init_feed_dict, init_fn
        self.save_summaries_secs, self.save_model_secs = save_summaries_secs, save_model_secs
        self.save_path = os.path.join(logdir, checkpoint_basename) if logdir else None
        self._recovery_wait_secs, self._should_stop, self._error = recovery_wait_secs, False, None
        self._due: dict[Callable[[Session], None], float] = {}

    @cached_property
    def summary_writer(self) -> Any:
        """The writer of summaries, or None. The default one is opened at its first use."""
        return summary.FileWriter(self._logdir) if self._logdir else None

    def prepare_or_wait_for_session(
        self,
        master: str = "",
        config: Any = None,
        *,
        start_standard_services: bool = True,
        wait_for_checkpoint: bool = False,
        max_wait_secs: float = 7200,
    ) -> Session:
        """Open a new session, restored from `logdir` or else initialised.

        Args:
            master: The session's target.
            config: The session's configuration.
            start_standard_services: Whether the session saves and summarises as it runs.
            wait_for_checkpoint: First wait until `logdir` has a checkpoint.
            max_wait_secs: The seconds after which it stops waiting, and initialises the session.

        Returns:
            The session, which the caller closes.
        """
        end = time.monotonic() + max_wait_secs * wait_for_checkpoint
        while self._logdir and time.monotonic() < end and not get_checkpoint_state(self._logdir):
            time.sleep(max(min(self._recovery_wait_secs, end - time.monotonic()), 0.1))
        session, self._should_stop = Session(master, self._graph, config), False
        if self.saver and self._logdir and (state := get_checkpoint_state(self._logdir)):
            self.saver.restore(session, state.model_checkpoint_path)
            self.saver.recover_last_checkpoints(state.all_model_checkpoint_paths)
        else:
            session.run(self.init_op or [], self.init_feed_dict)
            if self._init_fn:
                self._init_fn(session)
        session.run(self._local_init_op or [])
        if start_standard_services:
            self.start_standard_services(session)
        return session

    @contextmanager
    def managed_session(
        self,
        master: str = "",
        config: Any = None,
        start_standard_services: bool = True,
        close_summary_writer: bool = True,
    ) -> Iterator[Session]:
        """Open such a session for a `with` block, at whose end it closes and calls `stop`.

        `OutOfRangeError` only ends the block.

        Args:
            master: The session's target.
            config: The session's configuration.
            start_standard_services: Whether the session saves and summarises as it runs.
            close_summary_writer: Close the summary writer at the end.

        Yields:
            The session, as from `prepare_or_wait_for_session`.
        """
        session = self.prepare_or_wait_for_session(
            master, config, start_standard_services=start_standard_services
        )
        try:
            with suppress(OutOfRangeError):
                yield session
        finally:
            session.close()
            self.stop(close_summary_writer=close_summary_writer)

    def start_standard_services(self, sess: Session) -> None:
        """From its next run on, the session saves and summarises whenever that is due."""
        jobs = {
            self._save: self.saver and self.save_model_secs,
            self._summarise: self.summary_op is not None and self.save_summaries_secs,
        }
        self._due = {job: 0 for job, is_on in jobs.items() if is_on and self._logdir}
        sess._after_run = self._do_what_is_due

    def summary_computed(self, sess: Session, summary: Any, global_step: Any = None) -> None:
        """Write a summary that has been fetched.

        Args:
            sess: The session to read the global step in.
            summary: The fetched summary.
            global_step: The step to file it under; by default the current one.

        Raises:
            RuntimeError: There is no summary writer.
        """
        if not self.summary_writer:
            raise RuntimeError("writing a summary takes a logdir or a summary_writer")
        if global_step is None and self.global_step is not None:
            global_step = sess.run(self.global_step)
        self.summary_writer.add_summary(summary, global_step)

    def should_stop(self) -> bool:
        """Tell whether `request_stop` or `stop` was called since it last opened a session."""
        return self._should_stop

    def request_stop(self, ex: Any = None) -> None:
        """Make `should_stop` true. `stop` will raise `ex`, unless it is an `OutOfRangeError`."""
        self._should_stop, self._error = True, self._error or ex

    def stop(self, threads: Any = None, close_summary_writer: bool = True) -> None:
        """End the saving and summarising, and raise the error given to `request_stop`, if any.

        Args:
            threads: Ignored.
            close_summary_writer: Close the summary writer too.
        """
        self._should_stop, self._due, error, self._error = True, {}, self._error, None
        if close_summary_writer and (writer := vars(self).get("summary_writer")):
            writer.close()
        if isinstance(error, BaseException) and not isinstance(error, OutOfRangeError):
            raise error

    # The names from before TensorFlow 1.0, which it kept.
    PrepareSession, StartStandardServices = prepare_or_wait_for_session, start_standard_services
    SummaryComputed, ShouldStop = summary_computed, should_stop
    RequestStop, Stop = request_stop, stop

    def _do_what_is_due(self, session: Session) -> None:
        for job in [job for job, due in self._due.items() if due <= time.monotonic()]:
            if self._due.pop(job, None) is not None:  # its own runs come here too
                job(session)

    def _save(self, session: Session) -> None:
        self.saver.save(session, self.save_path, self.global_step)
        self._due[self._save] = time.monotonic() + (self.save_model_secs or 0)

    def _summarise(self, session: Session) -> None:
        try:
            found = session.run(self.summary_op)
        except InvalidArgumentError as error:
            return logging.warning("The supervisor cannot run summary_op, and gives up: %s", error)
        if self.summary_writer:
            self.summary_computed(session, found)
        self._due[self._summarise] = time.monotonic() + (self.save_summaries_secs or 0)
