"""`html/dashboard.html`: one file that shows the stored results, and opens from disk."""

from tracking.dashboard.page import write

__all__ = ["write"]
