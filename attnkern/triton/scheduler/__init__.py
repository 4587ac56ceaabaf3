"""Which program works on which tile."""
