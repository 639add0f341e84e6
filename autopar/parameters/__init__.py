"""Stores the model's parameters and buffers, and lends each rank its shards of them.

weights = FullWeights(model, mesh, device, StoredTypes())   # on real ranks, ShardedWeights
weights.lay_out(storage)                                    # the first plan's layouts, by parameter name
shards = weights.shards(rank)                               # what that rank's programs read
"""
