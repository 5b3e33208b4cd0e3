"""An office's jobs, which keep clear of weekends and holidays.

    python examples/business_calendar.py

It passes the turn of a year on a manual clock, and prints each run. It needs the extra `rrule`.
"""

import asyncio
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from aiodefer import Calendar, Cron, RRule, Scheduler, current_run
from aiodefer.testing import ManualClock

OFFICE = ZoneInfo("Europe/Berlin")
HOLIDAYS = {date(2026, 12, 24), date(2026, 12, 25), date(2026, 12, 31), date(2027, 1, 1)}


def is_closed(moment: datetime) -> bool:
    return moment.weekday() >= 5 or moment.date() in HOLIDAYS


def next_month_end(moment: datetime) -> datetime:
    """17:00 on the last business day. `skip` would remove that run, whereas this moves it."""
    month = moment.astimezone(OFFICE).date().replace(day=1)
    while True:
        month = (month + timedelta(days=31)).replace(day=1)
        slot = datetime.combine(month - timedelta(days=1), time(17), OFFICE)
        while is_closed(slot):
            slot -= timedelta(days=1)
        if slot > moment:
            return slot


async def announce(what: str) -> None:
    print(f"{current_run().slot_at.astimezone(OFFICE):%a %d %b %H:%M}  {what}")


async def main() -> None:
    clock = ManualClock(datetime(2026, 12, 23, tzinfo=OFFICE))
    first_review = datetime(2026, 1, 12, 10, tzinfo=OFFICE)
    triggers = {
        "send the digest": Cron("0 8 * * *", tz=OFFICE, skip=is_closed),
        "review": RRule("FREQ=WEEKLY;INTERVAL=2;BYDAY=MO", start=first_review, skip=is_closed),
        "close the books": Calendar(next_month_end),
    }
    async with Scheduler(clock=clock) as scheduler:
        for what, trigger in triggers.items():
            await scheduler.schedule(trigger, announce, what)
        await clock.advance(timedelta(days=13))


if __name__ == "__main__":
    asyncio.run(main())
