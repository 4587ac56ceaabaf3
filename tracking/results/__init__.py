"""The stored results: their format, their commits, and merging them."""
