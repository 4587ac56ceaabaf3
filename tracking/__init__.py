"""Runs the suites in `benchmarks/` over commits, as an asv plugin, and reads what they stored."""
