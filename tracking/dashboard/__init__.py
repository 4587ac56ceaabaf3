"""`html/dashboard.html`: one file that shows the stored results, and opens from disk."""
