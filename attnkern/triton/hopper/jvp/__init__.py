"""Forward mode: the forward pass and its tangents in one kernel. `portable/jvp.py` has the formulas."""
