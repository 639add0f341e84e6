"""Decides what the pins and the strategy leave open: `cost` prices, `search` decides, and `plan` records.

plan, lowered = search(problem, ModelIdentity.of(model, aliases), lower)
"""
