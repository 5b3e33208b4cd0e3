"""What requests, claims and outcomes do to rows. Free of I/O."""
