"""An export of all of a customer's notes, with a progress bar."""

from fastapi import APIRouter, HTTPException
from fastapi.responses import HTMLResponse

from aiodefer import Retry, current_run
from aiodefer.durable import Tasks, resource
from aiodefer.integrations.fastapi import JobsDep

from .database import AccountDep, read_notes
from .mail import mail
from .resources import Resources

router = APIRouter()
tasks = Tasks()


@tasks.task("export", retry=Retry(3))
async def export(account_id: int) -> None:
    resources = resource(Resources)
    notes = await read_notes(resources.database, account_id)
    pages = []
    for note in notes:
        current_run().report(len(pages), len(notes))
        pages.append(await resources.render(note))
    await mail(account_id, "\n".join(["Your notes", *pages]))


@router.post("/accounts/{account_id}/exports", status_code=202)
async def start_export(account: AccountDep, jobs: JobsDep) -> dict[str, str]:
    key = f"export:{account.id}"
    job = await jobs.schedule(0, export, account.id, key=key, on_conflict="keep")
    return {"url": f"/accounts/{account.id}/exports/{job.id}"}


@router.get("/accounts/{account_id}/exports/{job_id}")
async def show_export(account: AccountDep, job_id: int, jobs: JobsDep) -> HTMLResponse:
    job = await jobs.find(job_id)
    if job is None or job.key != f"export:{account.id}":
        raise HTTPException(404, "there is no such export")
    if job.state not in ("pending", "running"):
        return HTMLResponse(f"The export has ended: {job.state}")
    done, total = (job.progress.done, job.progress.total) if job.progress else (0, 1)
    bar = f'<progress value="{done}" max="{total}"></progress>'
    return HTMLResponse(bar, headers={"Refresh": "1"})
