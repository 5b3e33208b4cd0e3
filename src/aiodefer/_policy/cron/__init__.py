"""Cron expressions: their syntax, their dates, and the zone whose clocks they follow."""
