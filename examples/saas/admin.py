"""The dashboard, behind a password."""

import secrets

from fastapi import FastAPI, HTTPException, Request
from fastapi.security import HTTPBasic

from aiodefer import Scheduler
from aiodefer.dashboard import dashboard
from aiodefer.durable import DurableScheduler


def mount_dashboard(
    app: FastAPI, scheduler: Scheduler, jobs: DurableScheduler, password: str
) -> None:
    async def is_admin(request: Request) -> bool:
        login = await HTTPBasic()(request)
        if login and secrets.compare_digest(login.password.encode(), password.encode()):
            return True
        raise HTTPException(401, headers={"WWW-Authenticate": "Basic"})  # The browser asks again.

    app.mount("/jobs", dashboard(scheduler, jobs, authorize=is_admin, read_only=False))
