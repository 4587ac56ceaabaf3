"""The backward pass for heads wider than 256, whose dK and dV do not fit a program's registers.

At such widths a weight costs far less to store than to compute again. So each round takes some tiles of queries,
`scores.py` writes their P and dS to a workspace, and `gradients.py` multiplies those by dO, Q and K. That is five MMAs
for each block. No two programs of a launch add to one place, so it is deterministic.
"""
