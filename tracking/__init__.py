"""Runs the suites in `benchmarks/` over commits, as an asv plugin, and reads what they stored."""


class SetupError(Exception):
    """Nothing can be measured until the user fixes what the message names."""
