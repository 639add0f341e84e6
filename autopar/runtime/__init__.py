"""Runs the compiled programs: each rank plays its row of the schedule, gathering parameters and reducing gradients.

executor = StepExecutor(executable.for_rank(rank), grid, communicator, shards, sources, kept)
outputs, gradients = executor.step()
"""
