"""Keep examples that overlap from seeing each other's changes to the state that they share.

While an example waits for a value, later ones run. That is right as long as none changes what the
others can reach, so this is looked at whenever one pauses or ends. If it has changed something:

- and such changes are known to be put back in the end, they are hidden while others run;
- or else, if it is the oldest in progress, it goes on alone, and all later ones are withdrawn;
- or else its changes are undone, and it is withdrawn along with the later ones.

An example that is withdrawn is unwound, and its arguments are put back. No more start after that.
The model runs them again once those that remain have ended.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from treefold._ir.outcome import NeedsLoop
from treefold._pause.runner import Stop
from treefold._pause.sharing import Sharing, about_changing
from treefold._record.pending import Example
from treefold._state.arguments import SavedArguments, arrays_of_tensors, write_to_overlap
from treefold._state.places import Held, Numbers, Place
from treefold._state.snapshot import Change, OtherThreads, Snapshot
from treefold._state.world import may_act_outside
from treefold._torch.frames import users_line
from treefold._torch.internals import shares_memory, version, without_function_modes

# Up to these numbers of objects, a snapshot takes too little time to be worth leaving out.
_FEW_IN_MODEL, _FEW_IN_EXAMPLE = 10_000, 32
CHEAP_BULK = 4000  # bulk that costs no more than this is looked at whenever an example pauses
_MAX_GIVEN = 10_000  # objects from a stream's arguments that are watched along with the model's
Arguments = Callable[[int], Iterable[object]]


class Withdrawn(Exception):
    """Among an example's errors, marks it as one that is to run again."""


@dataclass(eq=False, slots=True)
class _Turn:
    """One example, from its start until its result is final."""

    example: Example
    arguments: SavedArguments | None = None
    lost: str = ""
    """If its arguments were saved only after it had started, what it may have changed in them."""
    has_paused: bool = False
    hidden: Sequence[Change] = ()


class Isolation:
    """Keeps one recorder's examples apart. `arguments` gives an example's own, by its index.

    Unless they must take effect `in_order`, any order of whole examples will do.
    """

    def __init__(
        self, sharing: Sharing, arguments: Arguments = lambda _: (), in_order: bool = True
    ) -> None:
        self._arguments, self._in_order = arguments, in_order
        self.begin(sharing)

    def begin(self, sharing: Sharing) -> None:
        """Start with no examples, and with no snapshot until `prepare`."""
        self._sharing = sharing
        self._shared: Snapshot | None = None
        self._of_model: Snapshot | None = None  # the same, without objects from the arguments
        self._kept: list[Change] = []  # by the example that went on alone
        self._turns: dict[int, _Turn] = {}
        self._running: dict[int, _Turn] = {}
        self._given: dict[int, object] = {}  # by id, all objects in the arguments of `_turns`
        self._current: _Turn | None = None
        self._alone: _Turn | None = None
        self._threads: OtherThreads | None = None
        self._is_prepared = self._have_overlapped = self._has_conflict = False
        self._has_others_changes = False  # whether those of earlier examples are among `_kept`
        self._lent: list[tuple[Place[bytes], bytes]] = []
        self._doubt = ""  # why the results will not do, if that is known before `verify`
        self._is_up_to_date = True  # whether no example has ended without a look
        self._seed = torch.default_generator.initial_seed()
        self._sizes = deque[int](maxlen=64)  # of the last examples' arguments
        self.may_seed = sharing.seeds
        """Whether the examples' code may seed a generator, so that no draw may be put off."""
        self.is_closed = False
        """Whether no more examples may start."""
        self.withdrawn: set[int] = set()
        self.failures: dict[int, RuntimeError] = {}
        """Examples that could be neither finished nor run again."""

    @property
    def catches(self) -> bool:
        """Whether the examples' code may catch an error, which a recorded call raises too late."""
        return self._shared is not None and self._shared.reach.usage.catches

    @property
    def class_testers(self) -> list[dict[str, object]]:
        return self._sharing.class_testers

    @property
    def passes_tensors_to_cpp(self) -> bool:
        return self._sharing.passes_tensors_to_cpp

    @property
    def seeds(self) -> bool:
        return self.may_seed or (self._shared is not None and self._shared.reach.usage.seeds)

    @property
    def cost(self) -> int:
        """The cost of `prepare` and of `verify`, in the units of `Place.cost`."""
        return self._shared.reach.bulk_cost if self._shared else 0

    @property
    def places(self) -> int:
        """How many places of shared state there are to look at."""
        return len(self._shared.reach.places) if self._shared else 0

    def prepare(self) -> None:
        """Take or renew the snapshot, between examples: first, and if the model may have changed.

        A model that has never needed a snapshot is spared a large one, until an example pauses.
        """
        if self._shared is not None:
            if self._shared.renewed() is None:
                is_models = self._shared is self._of_model
                self._shared = self._sharing.take(self._shared.reach.roots)
                self._of_model = self._shared if is_models else self._of_model
        elif self._sharing.is_wary or self._sharing.model_size <= _FEW_IN_MODEL:
            self._shared = self._of_model = self._sharing.take()
            self._is_prepared = not self._turns
        self._lent = arrays_of_tensors(self._shared) if self._shared else []
        self._is_up_to_date, self._threads = True, None
        self._seed = torch.default_generator.initial_seed()

    def admit(self, example: Example) -> bool:
        """Tell whether an example may start, and note it as running or as withdrawn."""
        turn, shared = _Turn(example), self._shared
        is_due = self._sharing.is_wary or self._sharing.example_size <= _FEW_IN_EXAMPLE
        if shared is not None and is_due and not self.is_closed:
            self._save_arguments(turn, shared)
            if self._running:
                self._share_arguments(turn)
                if cause := self._unwatched():
                    self._close(cause)
            if self._must_not_risk(turn):
                self.is_closed = True
                self._sharing.to_loop += 1
        if self.is_closed:
            self.withdrawn.add(example.index)
            example.errors += (Withdrawn(),)
            return False
        self._current = self._turns[example.index] = self._running[example.index] = turn
        return True

    def _must_not_risk(self, turn: _Turn) -> bool:
        """Tell whether an example may well have to run again, but could not be put back."""
        sharing, is_opaque = self._sharing, bool(turn.arguments and turn.arguments.opaque)
        return is_opaque and sharing.has_loop and (self.seeds or sharing.has_been_too_late)

    def switch(self, example: Example | None) -> None:
        """Note that the code of another example is about to run, or that of none."""
        if self._current is not None:
            self._after_pause(self._current)
        self._current = turn = None if example is None else self._running.get(example.index)
        if turn is not None and turn.hidden and self._shared:
            self._shared.redo(turn.hidden)
            turn.hidden = ()

    def end(self, example: Example) -> None:
        """Note that an example has ended, and deal with what it has changed."""
        turn, self._current = self._running[example.index], None
        self._look_at_lent()
        if self._have_overlapped or turn is self._alone:
            self._look(turn, may_hide=False)
            self._sharing.is_proven |= turn.has_paused and not self.is_closed
        else:
            self._is_up_to_date = False
        del self._running[example.index]
        if example.index in self.withdrawn:
            self._put_back_arguments(turn)
        elif turn is self._alone:
            self._learn_from_end()

    def before_exposing(self, x: Tensor) -> None:
        """Prepare for writes that no version will show, as through `.data` or `.numpy()`."""
        if self._current and self._current.arguments:
            self._current.arguments.copy_large(x)

    def before_uncounted_write(self, x: Tensor) -> None:
        """Call `before_change` if a write that no version will show is to reach a shared tensor."""
        with without_function_modes():
            watched = self._shared.reach.tensors if self._shared else ()
            is_shared = any(y.layout == x.layout and shares_memory(x, y) for y in watched)
        if is_shared:
            self.before_change(is_counted=False)

    def before_change(self, is_counted: bool = True) -> None:
        """Let the running example go on alone, or stop it: it is to change weights or gradients.

        Unless the change `is_counted` by a version, nothing will show that it was made.
        """
        if self._current is not self._alone:
            self.run_alone(f"they change weights or gradients at {users_line()}")
        self._is_prepared &= is_counted

    def run_alone(self, cause: str) -> None:
        """Let the running example go on alone if it is the oldest, and else stop it to run again.

        The `cause` is what the model's warning says, after "since".
        """
        if (turn := self._current) is not None and turn is not self._alone:
            self._close(cause)
            if turn.example.index in self.withdrawn or not self._is_oldest(turn):
                self.withdraw_from(turn.example.index)
                raise Stop
            self._go_alone(turn)

    def withdraw_from(self, first: int) -> None:
        """Withdraw this example and all later ones, which are to run again if at all."""
        self._withdraw([x for index, x in self._turns.items() if index >= first])

    def withdraw_failed(self, index: int) -> None:
        """Let a failed example run again in a loop, if that leaves no trace of its first run."""
        turns = [x for i, x in self._turns.items() if i == index or (i > index and self._in_order)]
        if not (self._shared and self._sharing.has_loop and self._can_take_back(turns)):
            return
        if self._kept or self._shared.changes():
            raise NeedsLoop("an example may catch the error of a call")
        self._withdraw(turns)
        self._sharing.to_loop += 1

    def is_overgrown(self) -> bool:
        """Tell whether far more objects are watched in the arguments than in the model."""
        shared, of_model = self._shared, self._of_model
        return bool(shared and of_model and shared.reach.size > of_model.reach.size + _MAX_GIVEN)

    def doubt(self, cause: str) -> None:
        """Let no more examples start, and make `verify` ask for a loop."""
        self._doubt, self.is_closed = cause, True

    def verify(self) -> None:
        """Ask for a loop if a full look shows a conflict. Call it before results become final."""
        if self._seed != torch.default_generator.initial_seed() and not self.seeds:
            self._sharing.seeds = True
            raise NeedsLoop("they seed torch's random generator")
        if self._doubt:
            raise NeedsLoop(self._doubt)
        if self._shared is not None and self._have_overlapped and self._alone is None:
            if changes := self._shared.changes():
                raise NeedsLoop(about_changing(self._shared.name(changes[0])))
            if write_to_overlap([x.arguments for x in self._turns.values() if x.arguments]):
                raise NeedsLoop("they write to arguments that share memory")

    def may_release(self) -> bool:
        """Tell whether results may become final: no undo could take back their changes too."""
        is_running = self._alone is not None and self._alone.example.index in self._running
        return not (is_running and self._has_others_changes)

    def release(self, index: int) -> None:
        """Forget an example whose result is final, or that is to run again."""
        turn = self._turns.pop(index, None)
        if turn is self._alone:  # whose changes now stand
            self._kept = []
        if turn and (own := turn.arguments):
            for key in own.objects:
                del self._given[key]
            # Large arguments are soon no longer saved, which will not do if examples change them.
            if own.size > _FEW_IN_EXAMPLE and not self._sharing.is_wary:
                self._sharing.is_wary = bool(own.changed())

    def may_take_back(self) -> bool:
        """Tell whether all that the examples did since the last release can be undone."""
        if (shared := self._shared) is None or not self._can_take_back([*self._turns.values()]):
            return False
        return shared.can_undo([*shared.changes(), *self._kept])

    def may_start_again_unseen(self) -> bool:
        """Tell whether the examples can be taken back, and have no outside effect to repeat."""
        if (shared := self._shared) is None or not self.may_take_back():
            return False
        return not may_act_outside(shared.reach, self._given.values())

    def take_back(self) -> bool:
        """Undo all that the examples did since the last release. Tell whether that was possible."""
        self._sharing.is_wary = True
        if (shared := self._shared) is None or not self.may_take_back():
            self._sharing.has_been_too_late = True
            return False
        shared.undo([*shared.changes(), *self._kept[::-1]])
        for turn in reversed(self._turns.values()):
            self._put_back_arguments(turn)
        return True

    def has_seen_changes(self) -> bool:
        """Tell whether the examples have changed their arguments, or the state that they share."""
        if self._kept or (self._shared and self._shared.changes()):
            return True
        return any(turn.arguments and turn.arguments.changed() for turn in self._turns.values())

    def has_left_no_trace(self) -> bool:
        """Tell whether the examples are known to have changed nothing at all."""
        return self._can_take_back(list(self._turns.values())) and not self.has_seen_changes()

    def finish(self) -> None:
        """Hand what was learned to the model. Only `begin` may follow."""
        if self._of_model is not None:
            self._sharing.keep(self._of_model)
        if self._sizes:
            self._sharing.example_size = sum(self._sizes) // len(self._sizes)
        if not self.is_closed:
            self._sharing.note_success()

    def _after_pause(self, turn: _Turn) -> None:
        if self._shared is None:
            self._shared = self._of_model = self._sharing.take()
        self._sharing.is_wary = self._have_overlapped = True
        self._threads = self._threads or OtherThreads()
        if not turn.has_paused:
            turn.has_paused = True
            self._save_arguments_late(turn)
            self._share_arguments(turn)
            assert turn.arguments is not None
            # Later examples that could not run again wait for this one to show that they need not.
            if turn.arguments.opaque and not self._sharing.is_proven and not self.is_closed:
                self._go_alone(turn)
        self._look_at_lent()
        self._sharing.pauses += 1
        if self.cost > CHEAP_BULK and self._sharing.pauses.bit_count() == 1 and self._alone is None:
            self._sample_bulk(self._shared)
        self._look(turn, may_hide=self._sharing.restores and self._is_up_to_date)

    def _sees_bulk(self) -> bool:
        """Tell whether each look takes in large containers. Code and classes are not worth it."""
        return bool(self._shared and self._shared.reach.large) and self.cost <= CHEAP_BULK

    def _look_at_lent(self) -> None:
        if self._lent and not all(place.holds(old) for place, old in self._lent):
            self.doubt("they write to a tensor through a NumPy array")

    def _sample_bulk(self, shared: Snapshot) -> None:
        """Look at large containers now, since a change that is put back is gone by `verify`."""
        for change in [x for x in shared.changes() if x.place.is_bulk and not x.is_resize][:1]:
            self.doubt(about_changing(shared.name(change)))
            self._sharing.pauses = 0

    def _look(self, turn: _Turn, may_hide: bool) -> None:
        """Deal with whatever the example that has just run has changed."""
        shared = self._shared
        changes = shared.changes(bulk=turn is self._alone or self._sees_bulk()) if shared else []
        if shared is None or not changes:
            self._is_up_to_date = True
        elif turn is self._alone:
            self._keep(changes)
        elif turn.example.index in self.withdrawn:
            shared.undo([x for x in changes if shared.can_undo([x])])
        elif may_hide and _can_be_hidden(changes) and self._can_undo(shared, changes):
            shared.undo(changes)
            turn.hidden = changes
        elif self._is_oldest(turn):
            self._go_alone(turn)
        else:
            self._give_way(turn, shared, changes)

    def _give_way(self, turn: _Turn, shared: Snapshot, changes: Sequence[Change]) -> None:
        """Withdraw an example that has changed what older ones in progress must not see."""
        self._close(cause := about_changing(shared.name(changes[0])))
        if self._can_undo(shared, changes):
            shared.undo(changes)
            self.withdraw_from(turn.example.index)
        elif self._in_order and not shared.can_undo(changes):
            self.failures[turn.example.index] = _too_late(cause, "the change cannot be undone")
            self.withdraw_from(0)
        else:
            self._go_alone(turn)

    def _go_alone(self, turn: _Turn) -> None:
        """Let an example keep its changes, and withdraw the later ones and those in progress."""
        shared, others = self._shared, [x for x in self._running.values() if x is not turn]
        others += [x for i, x in self._turns.items() if i > turn.example.index]
        changes = shared.changes() if shared else []
        # Costly bulk is not looked at after each example, so any of the others may have changed it.
        unseen = [x for x in changes if x.place.is_bulk and not x.is_resize]
        if shared and others and unseen and not self._sees_bulk():
            self._doubt = about_changing(shared.name(unseen[0]))
            self._withdraw([turn])
        else:
            self._alone, self._has_others_changes = turn, not self._is_up_to_date
            self._keep(changes)
        self._withdraw(others)

    def _keep(self, changes: Sequence[Change]) -> None:
        self._kept += changes
        if self._shared:
            self._shared.accept(changes)

    def _learn_from_end(self) -> None:
        """Learn from the example that went on alone whether the next ones must too."""
        sharing, shared = self._sharing, self._shared
        firsts = list({x.place: x for x in self._kept[::-1]}.values())[::-1]
        lasting = shared.lasting(firsts) if shared else []
        if shared and (lasting or (firsts and sharing.restores)):
            self._close(about_changing(shared.name((lasting or firsts)[0])))
        sharing.restores |= bool(firsts) and not lasting
        sharing.is_proven |= not lasting

    def _close(self, cause: str) -> None:
        """Let no more examples start, and tell the model why."""
        if not self._has_conflict:
            self._sharing.note_conflict(cause)
        self.is_closed = self._has_conflict = True

    def _withdraw(self, turns: Iterable[_Turn]) -> None:
        self.is_closed = True
        for turn in sorted(turns, key=lambda x: -x.example.index):
            if (index := turn.example.index) not in self.withdrawn:
                self.withdrawn.add(index)
                turn.example.errors += (Withdrawn(),)
                if index not in self._running:
                    self._put_back_arguments(turn)

    def _is_oldest(self, turn: _Turn) -> bool:
        return turn is next(iter(self._running.values()))

    def _unwatched(self) -> str:
        name = self._shared.reach.unwatched if self._shared else ""
        return name and f"they share {name}"

    def _can_undo(self, shared: Snapshot, changes: Sequence[Change]) -> bool:
        is_own = not (self._threads and self._threads.may_have_made(changes))
        return is_own and shared.can_undo(changes)

    def _can_take_back(self, turns: Sequence[_Turn]) -> bool:
        if not self._is_prepared or self._unwatched():
            return False
        for turn in turns:
            self._save_arguments_late(turn)
        return not any(map(_lost, turns))

    def _save_arguments_late(self, turn: _Turn) -> None:
        """Save a started example's arguments, and note if they may have changed already."""
        if turn.arguments is None and self._shared is not None:
            own = self._save_arguments(turn, self._shared)
            if any(type(x) is not Numbers or version(x.holder) for x, _ in own.items()):
                turn.lost = "an argument that it may have changed"

    def _save_arguments(self, turn: _Turn, shared: Snapshot) -> SavedArguments:
        known = self._given, shared.reach.found
        own = turn.arguments = SavedArguments(self._arguments(turn.example.index), known)
        self._sizes.append(own.size)
        self._given |= own.objects
        own.show_code(shared)
        return own

    def _share_arguments(self, turn: _Turn) -> None:
        """Watch the objects that this example was given, and an earlier one too."""
        assert self._shared is not None and turn.arguments is not None
        if new := [x for x in turn.arguments.shared if id(x) not in self._shared.reach.found]:
            if self._shared is self._of_model:  # which is kept for later batches
                self._shared = self._shared.copy()
            self._shared.add(new)

    def _put_back_arguments(self, turn: _Turn) -> None:
        self._save_arguments_late(turn)
        if (lost := _lost(turn)) or turn.arguments is None:
            why = f"{lost or 'an argument'} cannot be put back"
            self._sharing.has_been_too_late = True
            self.failures.setdefault(turn.example.index, _too_late(self._sharing.cause, why))
        else:
            turn.arguments.put_back()


def _lost(turn: _Turn) -> str:
    """Name what among an example's arguments may have changed for good, if anything."""
    if turn.lost or (own := turn.arguments) is None:
        return turn.lost
    return own.opaque or ("" if own.can_put_back() else "a tensor that it has written to")


def _can_be_hidden(changes: Sequence[Change]) -> bool:
    """Tell whether no change is to a lock, or to numbers that recorded calls are yet to read."""
    return not any(type(change.place) in (Held, Numbers) for change in changes)


def _too_late(cause: str, why: str) -> RuntimeError:
    return RuntimeError(
        f"the examples must run one after another, since {cause}. This showed only after several "
        f"had started, and {why}. The model's next batches will run in that way; "
        "max_examples=1 makes the first do so too."
    )
