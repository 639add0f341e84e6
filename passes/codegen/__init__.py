"""Turns a program's instructions into one rank's fx graph, and makes that graph quicker to run.

module, sizes = Program("forward_0", instructions, device).specialise(grid, at, microbatches=1)[0]
"""
