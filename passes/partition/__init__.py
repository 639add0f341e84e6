"""Turns each op into instructions over local tensors, with a reshard wherever two layouts differ.

relu(mm(x, w)), with the contracted dimension sharded over tp      ->      relu(all_reduce(mm(x, w), "tp"))
"""
