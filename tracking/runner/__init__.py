"""Chooses points, and measures them on one commit in worker processes."""
