"""Recurrence rules (RFC 5545): their text, their readings of a wall clock, and the trigger."""
