"""The store for one host: a SQLite file."""
