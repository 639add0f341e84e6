"""autopar's own ops, and the kernels that run them. How each may be sharded is in `autopar.rules`.

output, logsumexp = attention(query, key, value, None, True, None)      # one op in the graph, on any device
"""
