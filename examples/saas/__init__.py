"""A service that keeps its customers' notes. docs/tutorial.md explains it; `make saas` runs it.

It has no login, so whoever can reach it can act for any account.
"""
