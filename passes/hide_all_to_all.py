"""Moves a block's other matmuls, such as a shared expert's, to where its tokens are on their way to their experts.

    shared = mlp(x); sent = send_tokens(x); y = experts(sent)   ->   sent = send_tokens(x); shared = mlp(x); y = ...

The `overlap` pass then waits for the tokens only where they are used. This is done on the instructions that all ranks
share, so that their collectives stay in one order.
"""

from itertools import groupby

from autopar.completion.stages import numbered_block
from autopar.ir.instructions import Instruction, SendTokens
from autopar.ir.layout import EXPERTS
from autopar.ir.program import Local
from autopar.passes.lowered import Lowered


def hide_all_to_all(lowered: Lowered) -> None:
    if lowered.context.mesh.size(EXPERTS) > 1:
        blocks = groupby(
            lowered.instructions, lambda each: (each.place, numbered_block(each.op.module) if each.op else "")
        )
        lowered.instructions = [each for _, block in blocks for each in _reordered(list(block))]


def _reordered(block: list[Instruction]) -> list[Instruction]:
    """First the sends with what they need, then the matmuls that do not need them, and then the rest."""
    waiting, sends, matmuls = set[Local](), set[Instruction](), set[Instruction]()
    for each in block:
        if not waiting.isdisjoint(each.operands):
            waiting.update(each.results)
        elif isinstance(each, SendTokens) and not each.back:
            waiting.update(each.results)
            sends.add(each)
        elif each.arithmetic:
            matmuls.add(each)
    if not sends:
        return block
    first = _with_ancestors(block, sends)
    moved = first | _with_ancestors(block, matmuls)
    return [*first, *(each for each in moved if each not in first), *_reordered([x for x in block if x not in moved])]


def _with_ancestors(block: list[Instruction], wanted: set[Instruction]) -> dict[Instruction, None]:
    needed, found = set[Local](), []
    for each in reversed(block):
        if each in wanted or not needed.isdisjoint(each.results):
            found.append(each)
            needed.update(each.operands)
    return dict.fromkeys(reversed(found))
