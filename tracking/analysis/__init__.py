"""What stored times mean: rates, and which changes count."""
