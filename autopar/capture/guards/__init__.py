"""Records the Python state that a trace reads, and checks on each step that it still holds.

If `forward` returns `x * self.scale`, setting `model.scale = 2` compiles again. Setting `model.epoch = 2` does not.
"""
