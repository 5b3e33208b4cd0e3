"""A reminder bot that keeps no state of its own: the store is its list of reminders.

    python examples/reminder_bot.py

Type a user's name and a command, such as `ann in 5 tea`. Reminders last through a restart, in
reminders.db. A user is a tag, and a reminder is a key.
"""

import asyncio
import sys

from aiodefer import Every, Limit
from aiodefer.durable import DurableScheduler, StoredJob

HELP = "say: in SECONDS TEXT, every SECONDS TEXT, list, clear, or pause|resume|now|forget TEXT"

jobs = DurableScheduler("sqlite:///reminders.db")
ACTIONS = {"pause": jobs.pause, "resume": jobs.resume, "now": jobs.run_now, "forget": jobs.cancel}


# Chat services allow about one message a second to each user.
@jobs.task("remind", limit=Limit("chat", rate=1, per=1, by=lambda user, text: user))
async def remind(user: str, text: str) -> None:
    print(f"@{user} {text}", flush=True)


async def answer(user: str, message: str) -> str:
    match message.split():
        case ["in" | "every" as word, seconds, *words] if words:
            text = " ".join(words)
            when = float(seconds) if word == "in" else Every(float(seconds))
            job = await jobs.schedule(
                when, remind, user, text, key=f"{user} {text}", on_conflict="update", tag=user
            )
            return "still paused" if job.paused else f"first at {job.due_at:%H:%M:%S} UTC"
        case ["list"]:
            reminders: list[StoredJob] = []
            while page := await jobs.jobs(tag=user, after=reminders[-1] if reminders else None):
                reminders += page
            lines = [
                f"{job.args[1]}: {'paused' if job.paused else f'{job.due_at:%H:%M:%S} UTC'}"
                for job in reminders
            ]
            return "\n".join(lines) or "you have no reminders"
        case ["clear"]:
            return f"forgot {await jobs.cancel_all(user)}"
        case [action, *words] if action in ACTIONS and words:
            is_done = await ACTIONS[action](" ".join([user, *words]))
            return "done" if is_done else "no such reminder is waiting"
    return HELP


async def main() -> None:
    async with jobs:
        while line := await asyncio.to_thread(sys.stdin.readline):
            user, _, message = line.strip().partition(" ")
            try:
                print(await answer(user, message), flush=True)
            except ValueError as error:
                print(error, flush=True)


if __name__ == "__main__":
    asyncio.run(main())
