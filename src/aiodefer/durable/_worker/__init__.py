"""Claiming due rows, running them under a lease, and recording how they ended."""
