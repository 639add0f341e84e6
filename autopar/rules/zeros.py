"""Which of an op's operands make its results zero. Work on tokens whose gradient is zero can then be skipped."""

from typing import Any

import torch

from autopar.ir.graph import Op, Value, name_of
from autopar.ops.attention import attention_backward
from autopar.ops.cross_entropy import class_log_prob_backward
from autopar.ops.dropout_attention import dropout_attention_backward
from autopar.ops.experts import expert_matmul, expert_outer, expert_sums
from autopar.ops.head import linear_log_prob, linear_log_prob_backward
from autopar.ops.library import pin
from autopar.ops.masked_attention import masked_attention_backward
from autopar.rules.rule import Rule

Sets = tuple[tuple[int, ...], ...]
HEADS = (linear_log_prob, linear_log_prob_backward)
ATTENTION_BACKWARD = (attention_backward, masked_attention_backward, dropout_attention_backward)
# Zero in any one operand gives zero, for integers, masks and complex numbers too.
_PRODUCTS = {"mul", "bitwise_and", "logical_and", "native_dropout_backward", "_to_copy", "clone", "neg", "_conj"}
_PRODUCTS |= {"view_as_real", "view_as_complex"}
# These are linear too. Their rules do not say so, since no partial sum should pass them.
_LINEAR: dict[Any, Sets] = {expert_outer: ((0,), (1,)), torch.ops.aten.scatter.src: ((0, 2),)}
_LINEAR |= dict.fromkeys((pin, class_log_prob_backward, expert_matmul, expert_sums, *ATTENTION_BACKWARD), ((0,),))


def vanishing(op: Op, rule: Rule | None) -> list[Sets]:
    """For each result, the sets of operands that make it zero when all of their members are."""
    name = name_of(op)
    if op.target in HEADS:
        names = [name for name, argument in op.arguments.items() if isinstance(argument, Value)]
        counted, weighted = (tuple((i,) for i, x in enumerate(names) if x == y) for y in ("counted", "token_weights"))
        slopes = sum(op.arguments["wanted"])
        return [counted + weighted * (number >= len(op.results) - slopes) for number in range(len(op.results))]
    sets = _LINEAR.get(op.target, rule.linear if rule else ())
    if name in _PRODUCTS:
        sets = tuple((position,) for position in range(len(op.operands)))
    elif not sets and name.endswith("_backward"):  # A derivative is linear in the gradient that it is given.
        given = [x for key, x in op.arguments.items() if key.startswith("grad") and isinstance(x, Value)]
        sets = ((0,),) * (len(given) == 1 and op.args[0] is given[0])
    return [sets if rule else ()] * len(op.results)
