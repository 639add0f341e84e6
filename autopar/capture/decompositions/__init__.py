"""Ops that are traced as other ops, which shard better.

`x.var(0)` becomes a mean and a sum of squares about it, each a partial sum if dimension 0 is sharded.
"""
