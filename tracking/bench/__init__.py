"""`nox -s bench`: times variants of the working tree side by side, and stores nothing."""
