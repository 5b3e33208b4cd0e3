"""The two ways in: `create_app` for uvicorn, and `create_jobs` for `aiodefer worker`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from aiodefer import Scheduler
from aiodefer.durable import DurableScheduler
from aiodefer.integrations.fastapi import lifespan

from . import accounts, exports, mail, notes, reports, trials
from .admin import mount_dashboard
from .database import Database, create_tables, open_database
from .resources import open_resources
from .settings import Settings


def create_jobs() -> DurableScheduler:
    settings = Settings()
    return DurableScheduler(
        settings.database_url,
        tasks=[mail.tasks, trials.tasks, exports.tasks, reports.tasks],
        lifespan=open_resources,
        worker=settings.worker,
    )


def create_app() -> FastAPI:
    settings, scheduler, jobs = Settings(), Scheduler(), create_jobs()

    @asynccontextmanager
    async def run(app: FastAPI) -> AsyncIterator[dict[str, Database]]:
        async with open_database(settings.database_url) as database:
            await create_tables(database)
            async with lifespan(scheduler, jobs)(app):
                yield {"database": database}

    app = FastAPI(lifespan=run)
    app.state.scheduler, app.state.jobs = scheduler, jobs  # For the tests.
    for module in (accounts, notes, trials, exports, reports):
        app.include_router(module.router)
    if settings.admin_password:
        mount_dashboard(app, scheduler, jobs, settings.admin_password)
    return app
