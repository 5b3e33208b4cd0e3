"""Random sequences of calls, played in memory and on a store: the same things must happen."""

from datetime import timedelta
from tempfile import TemporaryDirectory

import anyio
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from aiodefer import Cron, Debounce, Every, KeyConflictError, Retry, current_run
from aiodefer.testing import ManualClock

from ..durable.databases import IN_MEMORY, Sqlite
from ..durable.support import START, elapsed
from .backends import Memory, Stored

# Each kind of duration has a fraction of its own, so that events seldom tie. What comes first at
# one instant is not promised.
RETRY = Retry(2, backoff=3.01, randomize=False)
TIMEOUT = 6.001
MAX_LATENESS = 2.00001

keys = st.sampled_from(["a", "a", "b"])
seconds = st.integers(0, 9)
series = st.fixed_dictionaries(
    {},
    optional={
        "times": st.integers(1, 3),
        "until": seconds.map(lambda n: START + timedelta(seconds=3 * n + 0.55)),
        "overlap": st.just("queue"),
        "missed": st.just("all"),
    },
)
whens = st.one_of(
    seconds,
    seconds.map(lambda n: START + timedelta(seconds=2 * n)),
    st.builds(Debounce, st.integers(0, 4), max_wait=st.sampled_from([None, 5])),
    series.map(lambda options: Every(4, **options)),
    series.map(lambda options: Every(4, first=0, **options)),
    st.builds(Every, st.just(4), mode=st.just("delay"), times=st.sampled_from([None, 2])),
    series.map(lambda options: Cron("*/5 * * * * *", **options)),
)
options = st.fixed_dictionaries(
    {
        "key": keys,
        "on_conflict": st.sampled_from(["error", "keep", "replace"]),
        "retry": st.sampled_from([RETRY, RETRY, None]),
        "timeout": st.sampled_from([None, None, TIMEOUT]),
        "max_lateness": st.sampled_from([None, None, MAX_LATENESS]),
    }
)
schedule = st.tuples(
    st.just("schedule"),
    whens,
    st.sampled_from([9.0001, 2.0001, 0]),
    st.sampled_from([1, 2, 0]),
    options,
)
cancel = st.tuples(st.just("cancel"), keys)
call = st.sampled_from([schedule] * 4 + [cancel]).flatmap(lambda strategy: strategy)
pause = st.tuples(st.sampled_from(["advance", "advance", "jump"]), seconds.map(lambda n: n + 0.13))


async def play(steps, build):
    """What ran, what was reported, and each call's answer."""
    clock, runs, errors, answers = ManualClock(START), [], [], []
    # These steer clear of docs/differences.md: a series' run that waits, and a stall in mid-run.
    used_keys, behind_a_key, may_stall = set(), set(), True

    async def work(label: int, takes: float, failures: int):
        run = current_run()
        due_at = None if label in behind_a_key else round(run.due_at.timestamp(), 4)
        runs.append((elapsed(clock), label, run.attempt, due_at))
        await clock.sleep(takes)
        if run.attempt <= failures:
            raise OSError

    def on_error(job, error):
        errors.append((elapsed(clock), job.key, type(error).__name__))

    async with build(clock=clock, on_error=on_error) as jobs:
        for label, ((verb, *details), (how, duration)) in enumerate(steps):
            if verb == "cancel":
                answers.append(await jobs.cancel(*details))
            else:
                when, takes, failures, options = details
                if isinstance(when, Every | Cron):
                    if options["key"] in used_keys:
                        if when.missed == "all":
                            continue
                        behind_a_key.add(label)
                    may_stall &= options["retry"] is None
                used_keys.add(options["key"])
                try:
                    job = await jobs.schedule(when, work, label, takes, failures, **options)
                    answers.append(job.state == "expired" or job.args)
                except KeyConflictError:
                    answers.append("conflict")
            await clock.advance(0)
            if how == "jump" and may_stall and not (await jobs.statistics()).running:
                clock.jump(duration)
                duration = 0
            await clock.advance(duration)
            answers.append(
                [job and (job.args, job.state) for job in [await jobs.get(k) for k in "ab"]]
            )
        await clock.advance(25)
        await jobs.stop("cancel")
    return sorted(runs), sorted(errors), answers


@settings(max_examples=30, phases=[Phase.generate])  # Shrinking would take minutes.
@given(st.lists(st.tuples(call, pause), min_size=8, max_size=12))
def test_a_store_agrees_with_memory(steps):
    with TemporaryDirectory(dir=IN_MEMORY) as directory:
        db = Sqlite(f"{directory}/jobs.db")
        stored = anyio.run(play, steps, lambda **options: Stored(db, **options))
    assert stored == anyio.run(play, steps, Memory)
