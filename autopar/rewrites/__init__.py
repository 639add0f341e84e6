"""The rewrite phase, between capture and completion: patterns of ops are raised to ops that shard or run better.

    gather(log_softmax(x), index)       ->      class_log_prob(x, index)

A rewrite is a function of an `Editor` and one op. It sees the op's producers and users, changes the forward pattern and
its backward together, and leaves alone whatever it cannot prove. Each has a file of its own, and a line here.
"""

from collections.abc import Callable
from typing import Any

import torch

from autopar.ir.graph import Graph, Op
from autopar.ops.attention import attention
from autopar.ops.cross_entropy import class_log_prob
from autopar.rewrites.attention_masks import MASKED_OPS, attention_masks
from autopar.rewrites.cross_entropy import cross_entropy
from autopar.rewrites.editor import Editor
from autopar.rewrites.grouped_queries import grouped_queries
from autopar.rewrites.head import fuse_head
from autopar.rewrites.unread import WINDOWS, unread_positions

# In order, each with the op at which its pattern is looked for.
REWRITES: list[tuple[Any, Callable[[Editor, Op], None]]] = [
    (attention, grouped_queries),
    *((target, attention_masks) for target in MASKED_OPS),
    (torch.ops.aten._log_softmax.default, cross_entropy),
    (class_log_prob, fuse_head),
    *((target, unread_positions) for target in WINDOWS),
]


def rewrite(graph: Graph, batch_parts: int = 1) -> None:
    editor = Editor(graph, batch_parts)
    for target, run in REWRITES:
        for op in graph.ops:
            if op.target is target:
                run(editor, op)
        editor.finish()
