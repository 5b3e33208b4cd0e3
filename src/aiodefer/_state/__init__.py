"""All that threads share: jobs, their keys and their counters, under one lock.

Only this package takes that lock, and only `table` changes a job. Nothing here awaits while it
holds the lock, or calls a callback, a listener or a finalizer.
"""
