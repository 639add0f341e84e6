"""Has each rank keep its own shard of the key-value cache, and write to it in place.

keys = cache_append(new, slot, length)      ->      keys = rank.write_cache(slot, new, length)
"""

from autopar.ir.instructions import Compute, Instruction, ReadCache, Stash, WriteCache
from autopar.ops.cache import POSITIONS, cache_append, cache_read
from autopar.passes.lowered import Lowered


def cache(lowered: Lowered) -> None:
    instructions, written = list[Instruction](), set[tuple[str, int]]()
    for each in lowered.instructions:
        if not (isinstance(each, Compute) and each.target in (cache_append, cache_read)):
            instructions.append(each)
            continue
        assert each.op is not None
        slot, length = each.op.args[1], each.op.results[0].shape[POSITIONS]
        # Keys that depend on no weight are computed by every stage that needs them, and a rank may have several.
        key = slot, lowered.context.state.stage_ranks[each.place.stage]
        if each.target is cache_read or key in written:
            instructions.append(ReadCache(slot, length).at(each.place, each.op, each.results))
            continue
        written.add(key)
        instructions.append(WriteCache(slot, each.args[0], length).at(each.place, each.op, each.results))
        # A prompt's attention reads the new keys themselves. This use keeps the write from being pruned.
        instructions.append(Stash(slot, each.results[0]).at(each.place, each.op))
    lowered.instructions = instructions
