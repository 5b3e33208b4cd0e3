"""What a worker holds, and when it must next go to the store. Free of I/O.

Times in seconds are on the worker's monotonic clock. It never trusts its own wall clock: it only
measures how long ago the database told the time.

A job that kills its worker makes its neighbours' leases lapse too, so a suspect, a job on its last
lease, starts apart from all others. Claims pause before it and after it, until each run has ended
or has lasted a whole lease. That bound keeps a long run from idling the worker.
"""

from math import inf

from aiodefer._checks import MAX_SECONDS
from aiodefer._clock import VirtualClock
from aiodefer._policy import JobProgress
from aiodefer._policy.timescales import SECOND, Micros, seconds_to_micros
from aiodefer.durable._rules.claims import ClaimResult
from aiodefer.durable._rules.payloads import dump_progress
from aiodefer.durable._rules.row import Row
from aiodefer.durable._rules.turn import MAX_TURN_BYTES, Turn, TurnReply
from aiodefer.durable._tasks import TaskRegistry

from .settings import WorkerSettings

# Shares of a lease. Between the two is the time for renewals to fail and be tried again, and after
# the second is the time for an interrupted run to clean up.
_RENEW_AT = 1 / 3
_GIVE_UP_AT = 4 / 5

# A bound on the size of one transaction.
_MAX_CLAIMS = 500
# How soon to look again at a claimable row that was locked: its holder may wake no worker.
_LOCKED_ROW_PAUSE = 0.02


class Lease:
    """A claim whose run has not yet let go."""

    progress: JobProgress | None = None  # The run's latest report. Any thread may set it.
    stored_progress: JobProgress | None = None

    def __init__(self, claim: Row, granted_at: float) -> None:
        self.claim = claim
        self.claimed_at = self.granted_at = granted_at
        self.is_given_up = False  # Its run must end. It is still renewed until then, if possible.
        self.is_lost = False  # Another worker has the job.
        self.is_void = False  # Its store has been replaced, so its result must reach no row.
        self.was_neglected = False  # The worker stalled, and never asked to renew it.


class LeaseTable:
    def __init__(self, settings: WorkerSettings, generation: int, worker: str) -> None:
        self.leases: set[Lease] = set()
        # The claims that have ended, until that is known to be committed.
        self.results: dict[Lease, ClaimResult] = {}
        self.is_claiming = True
        self._settings = settings
        self._capacity = settings.max_concurrency
        self._lease = settings.lease
        # Past the next poll. A virtual clock leaps, and must be told of whatever it can reach.
        is_virtual = isinstance(settings.clock, VirtualClock)
        look_ahead = MAX_SECONDS if is_virtual else 2 * settings.poll_interval
        self._look_ahead = seconds_to_micros(look_ahead)
        self._has_reports = False  # Whether a lease may have progress that is not yet stored.
        self._may_report_at = -inf
        self._reporting: dict[Lease, JobProgress] = {}
        self._generation = generation
        self._worker = worker
        self._must_declare = False
        self._must_watch = False
        self._look_at = -inf  # When there may be something to claim.
        self._anchor: tuple[Micros, float] | None = None  # One moment, on both clocks.
        self._recording: list[Lease] = []
        self._renewing: list[Lease] = []
        self._has_suspect_waiting = False
        # The other jobs get a turn after each suspect, or a crowd of suspects would starve them.
        self._took_suspect_last = False

    def look_now(self) -> None:
        self._look_at = -inf

    def watch_now(self) -> None:
        """Have the next turn ask whether any run has been cancelled with `interrupt`."""
        self._must_watch = bool(self.leases)

    def expect(self, visible_at: Micros) -> None:
        """Plan a turn for when a job becomes claimable, which is given by the database's clock."""
        self._look_at = min(self._look_at, self._to_monotonic(visible_at))

    def end(self, lease: Lease, result: ClaimResult) -> bool:
        """End a lease, and keep its result for the next turn. False if the lease is void."""
        self.leases.discard(lease)
        if lease.progress is not None:
            result = result._replace(progress=dump_progress(lease.progress))
        if not lease.is_void:
            self.results[lease] = result
        return not lease.is_void

    def note_progress(self, lease: Lease, progress: JobProgress) -> bool:
        """Keep a run's report, from any thread. Returns whether the next turn may now be sooner."""
        lease.progress = progress  # First, since `_take_reports` lowers the flag before it looks.
        is_first, self._has_reports = not self._has_reports, True
        return is_first

    def leave_old_store(self, generation: int) -> list[ClaimResult]:
        """Void every lease, and return the results that can no longer be recorded."""
        self._generation, self._must_declare = generation, True
        for lease in self.leases:
            lease.is_void = lease.is_lost = lease.is_given_up = True
        unrecorded, self.results = list(self.results.values()), {}
        self.look_now()
        return unrecorded

    def has_room(self) -> bool:
        return self._room() > 0 and not self._has_suspect_waiting

    def next_turn_at(self) -> float:
        if self.results or self._must_watch or (self._must_declare and self.is_claiming):
            return -inf
        look_at = max(self._look_at, self._resume_at()) if self._room() else inf
        report_at = self._may_report_at if self._has_reports or self._reporting else inf
        return min(self._next_renewal_at(), look_at, report_at)

    def next_give_up_at(self) -> float:
        granted = [lease.granted_at for lease in self.leases if not lease.is_given_up]
        return min(granted, default=inf) + self._lease * _GIVE_UP_AT

    def is_safe(self, lease: Lease, now: float) -> bool:
        """Whether no other worker can have the job yet, or soon. From any thread."""
        return not lease.is_given_up and now < lease.granted_at + self._lease * _GIVE_UP_AT

    def give_up(self, now: float) -> list[Lease]:
        """Give up the leases that are too near their end, and return them for interruption."""
        if now < self.next_give_up_at():
            return []
        ending = [
            lease for lease in self.leases if not lease.is_given_up and not self.is_safe(lease, now)
        ]
        for lease in ending:
            lease.is_given_up = True
        return ending

    def begin_turn(self, now: float, tasks: TaskRegistry) -> Turn:
        # All are renewed together, so that a worker needs three renewals a lease, not three a job.
        is_renewal_due = self._next_renewal_at() <= now
        self._recording, left_over = self._split_results(is_renewal_due)
        kept = [lease for lease in (*self.leases, *left_over) if not lease.is_lost]
        is_renewal_due |= any(self._renewal_at(lease) <= now for lease in left_over)
        self._renewing = kept if is_renewal_due else []
        # Results that are left over would pile up behind further claims.
        if room := (self._room() if self._resume_at() <= now and not left_over else 0):
            self._look_at = inf  # The reply will say, and so will any wake from here on.
        running = {lease.claim.id: lease.claim.token for lease in kept}
        must_watch, self._must_watch = self._must_watch, False
        own = tasks.in_queues(self._settings.queues)
        return Turn(
            generation=self._generation,
            declarations=tuple(tasks.declarations) if self._must_declare else (),
            results=[self.results[lease] for lease in self._recording],
            renewals=[lease.claim for lease in self._renewing],
            reports=self._take_reports(now),
            lease=seconds_to_micros(self._lease),
            names=[task.name for task in own],
            room=room,
            running=running,
            suspects=not (
                self._took_suspect_last or any(lease.claim.is_suspect for lease in self.leases)
            ),
            can_run_alone=self._alone_at() <= now,
            look_ahead=self._look_ahead,
            worker=self._worker,
            keeps_history=self._settings.history is not None,
            limits={task.name: task.limit for task in own if task.limit is not None},
            watched=running if must_watch else (),
        )

    def end_turn(self, turn: Turn, reply: TurnReply) -> tuple[list[Lease], list[Lease]]:
        """Take in a turn's reply. Returns the leases that were gained, and the leases lost."""
        self._anchor = reply.now, reply.after_now
        self._must_declare = False
        for lease in self._recording:
            if lease.claim.id in reply.passed_over and lease in self.results:
                self.results[lease] = self.results[lease]._replace(needs_rules=True)
            else:
                self.results.pop(lease, None)
        if turn.reports:
            for lease, progress in self._reporting.items():
                lease.stored_progress = progress
            self._reporting = {}

        lost = []
        for lease, is_renewed in zip(self._renewing, reply.renewed, strict=True):
            if is_renewed:
                lease.granted_at = reply.before_now
            else:
                lease.is_lost = lease.is_given_up = True
                lost += [lease] if lease in self.leases else []

        has_more = len(reply.claims) == turn.room or reply.should_claim_again
        if has_more or reply.has_met_suspect or self._took_suspect_last:
            self.look_now()
        elif reply.next_visible is not None:
            is_passed_over = reply.next_visible <= reply.now
            self.expect(
                reply.now + seconds_to_micros(_LOCKED_ROW_PAUSE)
                if is_passed_over
                else reply.next_visible
            )
        if turn.room:
            self._has_suspect_waiting = reply.has_met_suspect
            self._took_suspect_last = reply.has_met_suspect and bool(reply.claims)
        gained = [Lease(claim, reply.before_now) for claim in reply.claims]
        self.leases.update(gained)
        return gained, lost

    def to_stored(self, time: float) -> Micros | None:
        """Convert a time of the worker's clock to the database's. None before the first turn."""
        if self._anchor is None:
            return None
        stored_then, then = self._anchor
        return stored_then + seconds_to_micros(time - then)

    def _take_reports(self, now: float) -> list[tuple[Row, str]]:
        """The progress that is yet to be stored, unless some was sent in the last interval."""
        if now < self._may_report_at or not (self._has_reports or self._reporting):
            return []
        self._has_reports = False
        self._reporting = {
            lease: progress
            for lease in self.leases
            if (progress := lease.progress) is not None
            and progress != lease.stored_progress
            and not lease.is_lost
        }
        if self._reporting:
            self._may_report_at = now + self._settings.poll_interval
        return [(lease.claim, dump_progress(each)) for lease, each in self._reporting.items()]

    def _split_results(self, is_renewal_due: bool) -> tuple[list[Lease], list[Lease]]:
        """The leases whose results go into the next turn, and those whose results must wait."""
        leases, room = list(self.results), MAX_TURN_BYTES // (20 if is_renewal_due else 1)
        for count, result in enumerate(self.results.values()):
            if room < 0:
                return leases[:count], leases[count:]
            room -= len(result.value or result.answer or result.traceback or "")
        return leases, []

    def _renewal_at(self, lease: Lease) -> float:
        return lease.granted_at + self._lease * _RENEW_AT

    def _room(self) -> int:
        return min(self._capacity - len(self.leases), _MAX_CLAIMS) if self.is_claiming else 0

    def _alone_at(self) -> float:
        return max((lease.claimed_at for lease in self.leases), default=-inf) + self._lease

    def _resume_at(self) -> float:
        return self._alone_at() if self._has_suspect_waiting else -inf

    def _next_renewal_at(self) -> float:
        granted = [lease.granted_at for lease in self.leases if not lease.is_lost]
        return min(granted, default=inf) + self._lease * _RENEW_AT

    def _to_monotonic(self, stored_time: Micros) -> float:
        if self._anchor is None:
            return -inf
        stored_then, then = self._anchor
        return then + (stored_time - stored_then) / SECOND
