"""The compiler's data: meshes, layouts, the joint graph, the `DistributedContext` and instructions.

spec_of(((Factor(8),), (Factor(4),)), (0, REPLICATED), axes_of(FakeMesh(tp=2)))     # ("tp", None)
"""
