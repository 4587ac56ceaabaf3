"""`nox -s cliffs`: looks among seeded random calls for those on which the default kernel is slow."""
