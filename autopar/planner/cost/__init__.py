"""Predicts time and memory on a `Cluster`: of an op, of a list of instructions, and of a step.

instruction_costs(context, Cluster.resolve("h100")).seconds(lowered.instructions)
"""
