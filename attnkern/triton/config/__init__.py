"""Launch settings: the checked-in tables, and each card's changes to them."""
