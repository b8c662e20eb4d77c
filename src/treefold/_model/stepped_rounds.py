"""A scheduler's rounds in lockstep: who may join them, and whether they still pay."""

from collections.abc import Callable, Collection, Mapping

from treefold._model.base import ModelBase
from treefold._model.lockstep import Lockstep, SteppedStream
from treefold._model.rounds import Rounds
from treefold._record.recorder import Job
from treefold._run.tally import Tally
from treefold._weave.weave import Invocation

_ANY_SIZE = 0  # what is learned of lockstep holds for a stream however full it is

Learn = Callable[[Job, Tally, int], bool]
"""Counts some rounds with the most examples that they had, and tells whether a loop is faster."""


class SteppedRounds:
    """Runs a scheduler's examples in lockstep, for as long as that is the fastest way."""

    def __init__(self, model: ModelBase, max_examples: int, learn: Learn) -> None:
        self._model, self._max_examples, self._learn = model, max_examples, learn
        self._known: Lockstep | None = None
        self._stream: SteppedStream | None = None
        self._may_join = False
        # Since the rounds were last judged: the most in progress at once, and how many have ended.
        self._most = self._ended = 0

    @property
    def _lockstep(self) -> Lockstep:
        if self._known is None:  # an earlier stream may have shown it
            self._known = Lockstep.of(self._model._namespace(), is_stream=True)
        return self._known

    @property
    def is_running(self) -> bool:
        return self._stream is not None

    @property
    def is_open(self) -> bool:
        """Whether the next round may be given new examples."""
        return self._stream is None or self._may_join

    @property
    def is_wanted(self) -> bool:
        return self._lockstep.is_wanted(_ANY_SIZE)

    @property
    def is_untried(self) -> bool:
        return self._lockstep.is_untried(_ANY_SIZE)

    def note_tape(self, rounds: Rounds, has_drawn: bool) -> None:
        """Learn from the latest rounds on the tape whether to try lockstep."""
        self._known = lockstep = Lockstep.of(rounds.namespace, is_stream=True)
        examples = rounds.job.executor.tally.examples
        lockstep.note_tape(rounds.job, examples, rounds.traced_whole(), _ANY_SIZE)
        if has_drawn:
            lockstep.rule_out(_ANY_SIZE)

    def advance(
        self, new: Mapping[int, Invocation], cancelled: Collection[int]
    ) -> dict[int, object] | None:
        """Run one round, and return the results of the examples that have ended.

        It returns None if all those in progress must start again in another way.
        """
        if (stream := self._stream) is None:
            self._stream = stream = SteppedStream(self._model, self._lockstep)
            self._may_join = True
        stream.cancel(cancelled)
        job = self._model._job([x.args for x in new.values()], None)
        results = stream.advance(job, new) if self._model._may_loop(job.setting) else None
        if results is None:
            self._lockstep.forget(_ANY_SIZE)
            self.close()
            return None
        self._most = max(self._most, len(stream) + len(results))
        self._ended += len(results)
        if not stream or self._ended >= self._max_examples:
            self._judge(job, stream.tally)
        self._stream = stream or None
        return results

    def close(self) -> None:
        """Drop the examples in progress."""
        self._stream = None

    def _judge(self, job: Job, tally: Tally) -> None:
        if self._most > self._max_examples // 2 or self.is_untried:
            self._lockstep.note_success(tally, _ANY_SIZE)
        loop_is_faster = self._learn(job, tally, self._most)
        self._may_join = self.is_wanted and not loop_is_faster
        self._most = self._ended = 0
        tally.clear()
