"""`aiodefer migrate`: the only subcommand, besides `worker`, that creates or upgrades a store."""

import logging

from aiodefer.durable import DurableScheduler


def migrate(url: str, schema: str | None, sql: bool) -> None:
    store = DurableScheduler(url, schema=schema)._admin
    if sql:
        print(store.migration_script() or "-- The store is up to date.\n", end="")
        return
    logging.basicConfig(level=logging.INFO, format="%(message)s")  # It says what it waits for.
    has_changed = store.migrate()
    print(f"The store at {store.label} {'is now' if has_changed else 'was already'} up to date.")
