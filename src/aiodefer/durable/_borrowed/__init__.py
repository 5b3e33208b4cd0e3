"""Changes that are made through a caller's connection, as part of the caller's transaction."""

from .base import Borrower
from .postgres import PostgresBorrower
from .sqlite import SqliteBorrower

BORROWERS: dict[str, type[Borrower]] = {"SQLite": SqliteBorrower, "PostgreSQL": PostgresBorrower}
