"""The databases: their statements, their connections, and the thread that uses them."""
