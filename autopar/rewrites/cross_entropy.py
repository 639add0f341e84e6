"""Rewrites a log-softmax of which each token reads one class (cross entropy, DPO), so that the classes may be sharded.

gather(log_softmax(x), index)                                   ->  class_log_prob(x, index)
log_softmax_backward(scatter_add(zeros, index, gradient), ...)  ->  class_log_prob_backward(gradient, ..., index)
"""

import torch

from autopar.ir.graph import Op, made_by
from autopar.ops.cross_entropy import class_log_prob, class_log_prob_backward
from autopar.rewrites.editor import Editor, like, plain

aten = torch.ops.aten


def cross_entropy(editor: Editor, softmax: Op) -> None:
    (logits,), (scores,) = softmax.operands, softmax.results
    users = editor.users(scores)
    # In half precision, torch's kernel keeps its sums in float32, and the steps of ours would not.
    if not (logits.ndim and logits.dtype == scores.dtype and logits.dtype.itemsize >= 4 and users and all(users)):
        return
    (gather, *backwards), dim = scores.users, softmax.args[1] % logits.ndim
    if gather.target is not aten.gather.default or gather.args[1] % logits.ndim != dim or logits.shape[dim] in (0, 1):
        return
    index = gather.operands[1]
    if index.shape != (*logits.shape[:dim], 1, *logits.shape[dim + 1 :]) or not plain(softmax, gather, *backwards):
        return
    gradients = []
    for backward in backwards:
        if backward.target is not aten._log_softmax_backward_data.default or backward.args[2] % logits.ndim != dim:
            return
        scatter = made_by(backward.args[0], aten.scatter_add.default)
        if not (scatter and plain(scatter) and (zeros := made_by(scatter.args[0], aten.full.default))):
            return
        _, along, places, gradient = scatter.args
        if (zeros.args[1], along % logits.ndim, places, gradient.shape) != (0, dim, index, index.shape):
            return
        gradients.append(gradient)
    exponentials, total = like(logits, "exponentials"), like(logits, "total", index.shape)
    editor.replace(gather, class_log_prob, (logits, dim, index), [*gather.results, exponentials, total])
    for backward, gradient in zip(backwards, gradients):
        editor.replace(backward, class_log_prob_backward, (gradient, exponentials, total, dim, index), backward.results)
        backward.origins = (gather,) if backward.origins else ()
