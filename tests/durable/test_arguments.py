"""Arguments on their way through JSON, and calls that are refused."""

from __future__ import annotations

import enum
import functools
import math
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, tzinfo
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Literal
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, SecretStr

from aiodefer import Cron, Debounce, DelayTooLongError, Every
from aiodefer.durable import DurableScheduler

from .support import ONE_LOOP, START

if TYPE_CHECKING:
    from fractions import Fraction

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store, pytest.mark.parametrize(*ONE_LOOP)]

ID = UUID(int=7)


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Line:
    price: Decimal
    colour: Colour


class Order(BaseModel):
    order_id: UUID = Field(alias="orderId")
    lines: list[Line]


async def test_arguments_come_back_as_annotated(jobs, clock):
    @dataclass
    class Local:
        pair: tuple[int, int]

    received = []

    @jobs.task("typed")
    async def typed(
        id: UUID,
        when: datetime,
        order: Order,
        blob: bytes,
        local: Local,
        tags: set[str] | None,
        anything,
        *waits: timedelta,
        unused: Fraction | None = None,
    ) -> Fraction:
        received.append((id, when, order, blob, local, tags, anything, *waits))

    order = Order(orderId=ID, lines=[Line(Decimal("0.10"), Colour.RED)])
    plain = {"text": "\0 ' \" \\ é 🙂", "numbers": [2**70, 0.1, None, True]}
    args = (ID, START, order, b"\xff\0", Local((1, 2)), {"a"}, plain, timedelta(1), timedelta(2))
    async with jobs:
        assert (await jobs.schedule(1, typed, *args, key="k")).args == args
        assert (await jobs.get("k")).args == args
        await clock.advance(1)
    assert received == [args]


class Address(BaseModel):
    city: str | None = None
    lines: list[str] = Field(default_factory=list)


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None
    home: Address = Field(default_factory=Address)
    others: dict[str, list[Address]] = {}


class Signup(BaseModel):
    kind: Literal["signup"] = "signup"
    id: UUID = Field(default_factory=uuid4)
    day: date = Field(default_factory=date.today)
    patch: Patch


class Farewell(BaseModel):
    kind: Literal["farewell"] = "farewell"


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"name": "x"},
        {"email": None},
        {"home": {"city": "Oslo"}},
        {"others": {"work": [{"lines": []}, {}]}},
    ],
    ids=str,
)
async def test_a_model_s_unset_fields_stay_unset(jobs, clock, fields):
    received = []

    @jobs.task("apply")
    async def apply(patch: Patch, event: Annotated[Signup | Farewell, Field(discriminator="kind")]):
        received.extend([patch, event])

    event = Signup(patch=Patch(**fields))
    async with jobs:
        await jobs.schedule(0, apply, Patch(**fields), event)
        await clock.advance(0)
    assert received == [Patch(**fields), event]
    for patch in (received[0], received[1].patch):
        assert patch.model_dump(exclude_unset=True) == fields
    # What a factory would make differently tomorrow is stored, and the caller's model is untouched.
    assert received[1].model_fields_set == {"kind", "id", "day", "patch"}
    assert event.model_fields_set == {"patch"}


async def test_a_default_that_was_changed_in_place_is_stored(jobs):
    @jobs.task("apply")
    async def apply(patch: Patch): ...

    patch = Patch()
    patch.home.lines.append("1 High Street")
    [stored] = (await jobs.schedule(1, apply, patch)).args
    assert stored.model_dump(exclude_unset=True) == {"home": {"lines": ["1 High Street"]}}


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
async def test_a_lazy_annotation_can_name_a_class_further_down(jobs):
    source = """if True:
        @jobs.task("lazy")
        def lazy(one: Later, many: list[Later] | None) -> OnlyForTypeCheckers: ...

        class Later(BaseModel):
            n: int
    """
    module = {"jobs": jobs, "BaseModel": BaseModel}
    exec(compile(source, "lazy.py", "exec", dont_inherit=True), module)
    args = module["Later"](n=1), [module["Later"](n=2)]
    assert (await jobs.schedule(1, module["lazy"], *args)).args == args


async def test_a_large_payload_survives_claims_and_renewals(jobs, clock):
    lengths = []

    @jobs.task("large")
    async def large(text: str):
        await clock.sleep(25)
        lengths.append(len((await jobs.get("k")).args[0]))

    async with jobs:
        await jobs.schedule(0, large, "x" * (2**20 - 4), key="k")
        await clock.advance(25)
    assert lengths == [2**20 - 4]


@pytest.mark.parametrize(
    ("stored", "fails_after"), [('["seven"]', 3600), ("[]", 3600), ("{", 0), ('{"n": 1}', 0)]
)
async def test_a_row_that_no_longer_fits_fails_alone_and_is_kept(
    db, jobs, clock, errors, stored, fails_after
):
    received = []

    @jobs.task("count")
    async def count(n: int):
        received.append(n)

    async with jobs:
        for n in (1, 2, 3):
            await jobs.schedule(1, count, n)
        db.execute(f"UPDATE aiodefer_jobs SET args = '{stored}' WHERE args = '[2]'")
        await clock.advance(1)
        clock.jump(fails_after)
        await clock.advance(0)
        [failed] = await jobs.jobs()
    assert (sorted(received), failed.state, len(errors)) == ([1, 3], "failed", 1)
    assert failed.last_error.startswith("TypeError: ")
    assert db.execute("SELECT args FROM aiodefer_jobs") == [(stored,)]


def takes_int(n: Annotated[int, Field(gt=0)]): ...
def takes_anything(value=None): ...
def takes_secret(secret: SecretStr): ...
def takes_unresolved(value: Fraction): ...
def takes_a_scheduler(value: DurableScheduler): ...
def unregistered(): ...


class Nowhere(tzinfo):
    def utcoffset(self, moment):
        return timedelta(0)

    dst = utcoffset


@pytest.mark.parametrize(
    ("call", "options", "kind", "words"),
    [
        ((1, unregistered), {}, ValueError, "unregistered is not a registered task"),
        ((1, functools.partial(unregistered)), {}, ValueError, "not a registered task"),
        ((1, "takes_int"), {}, TypeError, "must be a function"),
        ((takes_int, 1), {}, TypeError, "the time comes first"),
        ((1, takes_int), {}, TypeError, "missing a required argument: 'n'"),
        ((1, takes_int, 1, 2), {}, TypeError, "too many"),
        ((1, takes_int, "one"), {}, TypeError, "n: Input should be a valid integer"),
        ((1, takes_int, 0), {}, TypeError, "greater than 0"),
        ((1, takes_int, "1"), {}, TypeError, "would come back from JSON as 1"),
        ((1, takes_anything, ID), {}, TypeError, "annotate the parameter"),
        ((1, takes_anything, (1, 2)), {}, TypeError, r"as \[1, 2\]"),
        ((1, takes_anything, {1: 2}), {}, TypeError, "would come back"),
        ((1, takes_anything, math.nan), {}, TypeError, "would come back"),
        ((1, takes_anything, object()), {}, TypeError, "do not fit"),
        ((1, takes_anything, "\ud800"), {}, TypeError, "do not fit"),
        ((1, takes_secret, SecretStr("x")), {}, TypeError, "would come back"),
        ((1, takes_unresolved, 1), {}, TypeError, "TYPE_CHECKING"),
        ((1, takes_a_scheduler, None), {}, TypeError, "cannot store"),
        ((1, takes_anything, "x" * 2**20), {}, ValueError, "1 MiB"),
        ((1, takes_anything), {"key": 7}, TypeError, "must be a str"),
        ((1, takes_anything), {"key": "k" * 1001}, ValueError, "1,000"),
        ((1, takes_anything), {"key": "a\0b"}, ValueError, "NUL"),
        ((1, takes_anything), {"key": "\ud800"}, ValueError, "surrogate"),
        ((1, takes_anything), {"on_conflict": "merge"}, ValueError, "'replace'"),
        ((1, takes_anything), {"max_lateness": -1}, ValueError, "negative"),
        ((1, takes_anything), {"timeout": 1}, TypeError, "timeout"),
        ((-1, takes_anything), {}, ValueError, "negative"),
        ((True, takes_anything), {}, TypeError, "True"),
        ((1.9e9, takes_anything), {}, DelayTooLongError, "timestamp"),
        ((datetime(2030, 1, 1), takes_anything), {}, ValueError, "naive"),
        ((Debounce(1), takes_anything), {}, ValueError, "needs a key"),
        ((Every(1, overlap="allow"), takes_anything), {}, ValueError, "never overlap"),
        ((Cron("@daily", tz=Nowhere()), takes_anything), {}, TypeError, "IANA"),
    ],
)
@pytest.mark.existing_store(False)
async def test_a_refused_call_stores_nothing(sqlite, call, options, kind, words):
    jobs = DurableScheduler(sqlite.url)
    for task in (takes_int, takes_anything, takes_secret, takes_unresolved, takes_a_scheduler):
        jobs.task(task.__name__)(task)
    with pytest.raises(kind, match=words):
        await jobs.schedule(*call, **options)
    assert not sqlite.path.exists()


async def test_bad_declarations_and_questions_are_refused(sqlite):
    jobs = DurableScheduler(sqlite.url)
    assert jobs.task("taken")(takes_int) is takes_int
    for register in (jobs.task("taken"), jobs.scheduled(Every(1), name="taken")):
        with pytest.raises(ValueError, match="already belongs to takes_int"):
            register(takes_anything)
    with pytest.raises(TypeError, match="needs a name"):
        jobs.task(takes_anything)
    with pytest.raises(TypeError, match="Retry"):
        jobs.task("other", retry=3)(takes_anything)
    with pytest.raises(TypeError, match="Every or a Cron"):
        jobs.scheduled(60)
    with pytest.raises(TypeError, match="missing a required argument"):
        jobs.scheduled(Every(1))(takes_int)
    with pytest.raises(ValueError, match="'pending'"):
        await jobs.jobs("waiting")
    with pytest.raises(TypeError, match="id must be an int"):
        await jobs.delete("7")
    with pytest.raises(TypeError, match="generator"):
        DurableScheduler(sqlite.url, on_error=lambda job, error: (yield))
    for option in ("lease", "max_concurrency", "poll_interval"):
        with pytest.raises(ValueError, match=option):
            DurableScheduler(sqlite.url, **{option: 0})


async def test_a_renamed_task_still_runs_the_rows_with_its_old_name(deploy, clock):
    old, new, received = deploy(), deploy(), []

    def note(text: str):
        received.append(text)

    old.task("old-name")(note)
    new.task("new-name")(new.task("old-name")(note))
    await old.schedule(1, note, "old")
    async with new:
        assert (await new.schedule(2, note, "new")).name == "new-name"
        await clock.advance(2)
    assert received == ["old", "new"]


async def test_the_ends_of_the_calendar_can_be_stored(jobs):
    jobs.task("note")(takes_anything)
    ends = [datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)]
    for when in ends:
        await jobs.schedule(when, takes_anything)
    assert [job.due_at for job in await jobs.jobs()] == ends
