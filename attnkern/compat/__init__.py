"""Stand-ins for the interfaces of other attention libraries. Each is a thin layer over the public functions."""
