"""A worker's turn: one transaction that records ends, renews leases and claims due jobs."""
