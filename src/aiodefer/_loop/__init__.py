"""The thin layer that waits and spawns. It runs on the loop's thread unless it says otherwise.

It takes no lock, and changes a job only by asking `_state`.
"""
