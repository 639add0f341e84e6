"""Traces control flow that depends on data: `torch.cond`, `while_loop`, `scan`, and branches that only raise.

`assert (x > 0).all()` becomes an output of the graph, which makes every rank raise when it is false.
"""
