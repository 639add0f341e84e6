"""Runs a layer of routed experts on rows that are sorted by expert, and under `ep` on the ranks that hold them.

    rows = to_pairs(x)                      route = route_all(experts)
    a = silu(expert_matmul(rows, up))   ->  a = silu(sorted_matmul(sort_rows(x, route), route, up))
    y = from_pairs(expert_matmul(a, down))  y = unsort_rows(sorted_matmul(a, route, down), route)

An op between the matmuls runs on the sorted rows if its rule shows that it treats each row by itself. Any other reader
gets the rows back in token order, so nothing rests on what an activation is. The backward pass reuses the route.
"""

import math
from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple

import torch

from autopar.ir.graph import Value, substitute
from autopar.ir.instructions import Aliasing, AllReduce, Compute, CountOnce, Instruction, PlanDispatch, SendTokens
from autopar.ir.layout import EXPERTS, PARTIAL, REPLICATED, Factor, placed
from autopar.ir.program import LOOP, Local, Query, split_of
from autopar.ops import routing
from autopar.ops.experts import SORTED_KERNELS, from_pairs, to_pairs
from autopar.passes.lowered import Lowered
from autopar.passes.prune import pruned


class _Way(NamedTuple):
    """What the expert ops that share a route have in common."""

    experts: Local  # each token's choices
    factors: tuple[Factor, ...]  # of their count
    sharded: bool  # whether a rank holds only some of the experts
    stage: Any

    @property
    def total(self) -> int:
        return math.prod(factor.size for factor in self.factors)


def sort_by_expert(lowered: Lowered) -> None:
    names, given = [axis.name for axis in lowered.context.axes], lowered.instructions
    column, members = names.index(EXPERTS) if EXPERTS in names else 0, lowered.context.mesh.size(EXPERTS)
    found = with_sorted_rows(given, column, members, lowered.context.per_rank)
    lowered.instructions = given if found is given else pruned(found)


def with_sorted_rows(
    instructions: list[Instruction], column: int, members: int, own_tokens: bool = False
) -> list[Instruction]:
    """`ep` has `members` ranks, and `column` is its entry in a layout. Leaves unread results to be pruned.

    With `own_tokens`, the ranks' tokens differ even though no layout says so.
    """
    if not any(getattr(each, "target", None) in SORTED_KERNELS for each in instructions):
        return instructions
    return _Sorter(column, members, own_tokens).run(instructions)


def _stage(instruction: Instruction) -> Any:
    return instruction.place.stage if instruction.place.section in LOOP else instruction.place


def _table(instruction: Compute) -> Local:
    """The tensor of an expert op that has an entry for each expert."""
    last = instruction.operands[-1]
    return last if last.dtype.is_floating_point else instruction.results[0]


def _choices(instruction: Compute) -> Local:
    return next(local for local in instruction.operands if not local.dtype.is_floating_point)


class _Sorter:
    def __init__(self, column: int, members: int, own_tokens: bool) -> None:
        self.own_tokens = own_tokens
        self.column, self.members, self.instructions = column, members, list[Instruction]()
        self.tables: dict[_Way, Local] = {}
        self.routes: dict[_Way, tuple[Local, Local | None]] = {}  # with the dispatch, if tokens travel
        self.sorted: dict[tuple[Local, _Way], Local] = {}
        self.made_sorted: dict[Local, _Way] = {}

    def run(self, instructions: list[Instruction]) -> list[Instruction]:
        ways, unmade = self._ways(instructions), {local for each in instructions for local in each.results}
        for self.current in instructions:
            each: Any = self.current
            given = (self.made_sorted[x] for x in each.operands if x in self.made_sorted)
            way = ways.get(each) or next((way for way in given if way.stage == _stage(each)), None)
            if way is None or way.experts in unmade:
                self.instructions.append(each)
            elif getattr(each, "target", None) in SORTED_KERNELS:
                self._expert_op(each, way)
            elif getattr(each, "target", None) is from_pairs:
                self._unsort(self.sorted[each.operands[0], way], way, each.results[0], each.args[2])
            elif rows := self._rows(each, way):
                self._row_wise(each, way, rows)
            else:
                self.instructions.append(each)
            unmade.difference_update(each.results)
        return self.instructions

    def _ways(self, instructions: list[Instruction]) -> dict[Instruction, _Way]:
        """The expert ops, and the row-wise ops that lead up to them."""
        ways, wanted = dict[Instruction, _Way](), dict[Local, _Way]()
        for each in reversed(instructions):
            if isinstance(each, Compute) and each.target in SORTED_KERNELS:
                table, experts = _table(each), _choices(each)
                way = _Way(experts, table.dims[0], self.members > 1 and table.is_sharded(0), _stage(each))
                self.tables[way], rows = table, [x for x in each.operands if x not in (table, experts)]
            else:
                found = next((wanted[x] for x in each.results if x in wanted), None)
                if found is None or found.stage != _stage(each) or not (rows := self._rows(each, found)):
                    continue
                way = found
            ways[each] = way
            wanted.update(dict.fromkeys(rows, way))
        return ways

    def _rows(self, each: Instruction, way: _Way) -> list[Local]:
        """If each row of the results follows from the same row of some operands, those operands."""
        tensors = [*each.operands, *each.results]
        if isinstance(each, CountOnce) or getattr(each, "target", None) is torch.ops.aten.alias.default:
            rows = tensors
        elif isinstance(each, Compute) and each.op and each.rule and each.kernel is each.op.target:
            labels = dict(zip((*each.op.operands, *each.op.results), each.rule.tensors))
            known = each.op.target not in (to_pairs, from_pairs) and all(x.value in labels for x in tensors)
            own = next(iter(labels[each.results[0].value]), ()) if known else ()
            if not own or (each.rule.whole | each.rule.contiguous) & set(own):
                return []
            # A value that is passed twice may be labelled in two ways, so all positions are looked at.
            leads = [dims[:1] == (own,) for dims in each.rule.tensors]
            others = (dim for dims, lead in zip(each.rule.tensors, leads) for dim in dims[lead:])
            values = [*each.op.operands, *each.op.results]
            leading = {value for value, lead in zip(values, leads) if lead}
            if any(set(own) & set(dim) for dim in others) or [value in leading for value in values] != leads:
                return []
            rows = [x for x in tensors if x.value in leading]
        else:
            return []
        sharding = _row_sharding(way.experts)
        for x in tensors:
            if x in rows and (x.value.shape[0] != way.experts.value.numel or _row_sharding(x) != sharding):
                return []
            if way.sharded and x.layout[self.column] != REPLICATED and not (x in rows and sharding[self.column]):
                return []
            if min(x.layout) < PARTIAL or (x in each.results and x not in rows):
                return []
        sorted_elsewhere = any(self.made_sorted.get(x, way) != way for x in each.operands)
        return [] if sorted_elsewhere else [x for x in each.operands if x in rows]

    def _emit(self, instruction: Instruction, *results: Local) -> Local:
        self.instructions.append(instruction.at(self.current.place, self.current.op, list(results)))
        return results[0]

    def _call(self, function: Any, args: tuple[Any, ...], result: Local, **details: Any) -> Local:
        return self._emit(Compute(function, args, {}, **details), result)

    def _route(self, way: _Way) -> tuple[Local, Local | None]:
        if way not in self.routes:
            experts, table = way.experts, self.tables[way]
            route, dispatch = _like(experts, "route"), None
            if not way.sharded:
                self._call(routing.route_all, (experts, way.total), route)
            elif experts.layout[self.column] == REPLICATED and not self.own_tokens:
                self._call(routing.route_own, (experts, way.total, table.start(0), table.shape), route)
            else:
                dispatch, plan = (
                    _like(experts, "dispatch"),
                    PlanDispatch(experts, EXPERTS, split_of(table, self.column)),
                )
                plan.slots = (0, 1)
                self._emit(plan, route, dispatch)
            self.routes[way] = route, dispatch
        return self.routes[way]

    def _travelling(self, tokens: Local, way: _Way) -> Local:
        """The tokens' copies: one for each member that holds any of a token's experts, if all are as likely."""
        k, foreign = way.experts.value.shape[1], way.total - way.total // self.members
        copies = math.ceil(self.members * (1 - math.comb(foreign, k) / max(math.comb(way.total, k), 1)) - 1e-9)
        copies = max(min(copies, k), 1)
        value = Value(tokens.value.name, (*tokens.value.shape, copies), tokens.dtype)
        return Local(value, (*tokens.dims, (Factor(copies),)), tokens.layout, tokens.dtype)

    def _sort(self, pairs: Local, way: _Way) -> Local:
        if (pairs, way) not in self.sorted:
            (route, dispatch), made = self._route(way), pairs.producer
            if isinstance(made, Compute) and made.target is to_pairs and made.args[1] == way.experts.value.shape[1]:
                tokens, shared = made.operands[0], made.operands[0].value.ndim == 2
            else:
                args = pairs, way.experts.value.shape[1]
                tokens, shared = self._call(routing.side_by_side, args, copy(pairs), aliasing=Aliasing.OPERAND), False
            if dispatch:
                sent = self._call(routing.pack_tokens, (tokens, dispatch), self._travelling(tokens, way))
                tokens = self._emit(SendTokens(sent, EXPERTS, dispatch, False), copy(sent))
            self.sorted[pairs, way] = self._call(routing.sort_rows, (tokens, route, shared), copy(pairs))
        return self.sorted[pairs, way]

    def _unsort(self, rows: Local, way: _Way, tokens: Local, summed: bool) -> None:
        route, dispatch = self._route(way)
        args = rows, route, summed
        if dispatch:
            sent = self._call(routing.unsort_rows, args, self._travelling(tokens, way))
            returned = self._emit(SendTokens(sent, EXPERTS, dispatch, True), copy(sent))
            self._call(routing.sum_returned, (returned, dispatch), tokens)
        elif way.sharded:
            part = self._call(routing.unsort_rows, args, tokens.laid_out(placed(tokens.layout, self.column, PARTIAL)))
            self._emit(AllReduce(part, EXPERTS, "sum"), tokens)
        else:
            self._call(routing.unsort_rows, args, tokens)

    def _give(self, instruction: Instruction, way: _Way, results: Sequence[Local]) -> None:
        """Adds an instruction that makes sorted rows, and then puts them in token order for whoever needs that."""
        self._emit(instruction, *map(copy, results))
        for rows, pairs in zip(instruction.results, results):
            self.sorted[pairs, way], self.made_sorted[pairs] = rows, way
            self._unsort(rows, way, tokens := copy(pairs), summed=False)
            self._call(torch.flatten, (tokens, 0, 1), pairs, aliasing=Aliasing.OPERAND)

    def _expert_op(self, each: Compute, way: _Way) -> None:
        table, (route, _) = _table(each), self._route(way)
        gives_rows = table is not each.results[0]

        def given(local: Local) -> Local:
            return route if local is way.experts else local if local is table else self._sort(local, way)

        args = substitute(each.args if gives_rows else each.args[:-1], Local, given)
        kernel = Compute(SORTED_KERNELS[each.target], args, {}, kernel=each.target, arithmetic=each.arithmetic)
        self._give(kernel, way, each.results) if gives_rows else self._emit(kernel, table)

    def _row_wise(self, each: Instruction, way: _Way, rows: list[Local]) -> None:
        queries: list[Query] = []
        substitute(each.arguments if isinstance(each, Compute) else (), Query, queries.append)
        tensors = *rows, *each.results
        shapes = [x.shape for x in tensors]
        # Any other may speak of the number of rows. One about the columns, which `tp` may shard, does not.
        if way.sharded and not all(query in shapes or any(x.asked_dim(query) for x in tensors) for query in queries):
            self.instructions.append(each)
            return
        again = copy(each)
        again.rewire(lambda local: self._sort(local, way) if local in rows else local)
        if isinstance(again, Compute) and way.sharded:
            again.sized_by_data, route = True, self._route(way)[0]
            shape = Local(Value("shape", (), None), (), (REPLICATED,) * len(route.layout), None)

            def resized(query: Query) -> Any:
                if query not in shapes:
                    return query
                return self._call(routing.sorted_shape, (query, route), copy(shape), aliasing=Aliasing.OPERAND)

            again.rewire(resized, Query)
        self._give(again, way, each.results)


def _like(local: Local, name: str) -> Local:
    return Local(Value(name, local.value.shape, local.dtype), local.dims, local.layout, local.dtype)


def _row_sharding(local: Local) -> tuple[Factor | None, ...]:
    """By axis, the factor of the first dimension that it shards, if any."""
    return tuple([local.dims[0][each] if 0 <= each < len(local.dims[0]) else None for each in local.layout])
