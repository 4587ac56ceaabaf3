"""Shows stored results: as the dashboard, as the README's charts and as CSV."""
