"""Changes that are made through a caller's connection, as part of the caller's transaction."""
