"""Saved steps: their rows, their rules, their SQL, and one call of a task that has some."""
