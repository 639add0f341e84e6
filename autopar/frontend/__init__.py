"""The compiled model: from a call to the program that serves it, and the bridge to autograd.

`model.step(x)` (module.py) finds or compiles a program (dispatch.py), and runs it on each rank (launcher.py).
"""
