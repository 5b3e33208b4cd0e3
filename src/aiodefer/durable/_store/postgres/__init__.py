"""The store for many hosts: PostgreSQL. Only `store.py` and what it uses need psycopg."""
