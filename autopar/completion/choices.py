"""From an op's rule and its tensors' factors to the ways in which one axis can run it.

For `m k, k n -> m n` they are: replicate; shard m; shard n; shard k and give a partial sum; or pass on either
operand's partial sum.
"""

from collections import defaultdict
from typing import Any

from autopar.completion.experts import routed_choices
from autopar.ir.factoring import Choice
from autopar.ir.layout import PARTIAL, REPLICATED, Dims, Factor, factors_of
from autopar.ir.sizes import divide, plain
from autopar.rules.rule import Rule

# Per label and tensor that has it: its factors, by the size of what precedes them in the label, with their indices.
_Tensors = dict[int, dict[tuple[Any, Factor], int]]
_Found = dict[Any, _Tensors]


def choices_of(
    rule: Rule | None, operands: int, dims: tuple[Dims, ...], passing: tuple[tuple[int, ...], ...]
) -> tuple[tuple[Choice, ...], list[tuple[int, int]]]:
    """The choices, and the factors (tensor, index) that none of them shards. `passing` sets may be partial sums."""
    count = len(dims)
    choices = [Choice((REPLICATED,) * operands, (REPLICATED,) * (count - operands))]
    if rule is not None:
        found, repeated = _locate(rule, dims)
        shardings = [
            {position: factors[key] for position, factors in tensors.items()}
            for label, tensors in found.items()
            if label not in rule.whole and label not in repeated
            for key in next(iter(tensors.values()))
            if all(key in factors for factors in tensors.values())
            and (label not in rule.contiguous or _is_in_order(rule, label, *key))
        ]
        for sharding in (*shardings, *_fused_shardings(rule, found)):
            absent = [
                PARTIAL if p in rule.addends and operands not in sharding else REPLICATED for p in range(operands)
            ]
            absent += [REPLICATED if p in rule.reduced else rule.reduction for p in range(count - operands)]
            placements = [sharding.get(p, absent[p]) for p in range(count)]
            position, index = slot = next(iter(sharding.items()))
            batch = factors_of(dims[position])[index][1].batch
            choices.append(Choice(tuple(placements[:operands]), tuple(placements[operands:]), slot, batch))
        for linear in passing:
            needs = tuple(PARTIAL if position in linear else REPLICATED for position in range(operands))
            choices.append(Choice(needs, (PARTIAL,) * (count - operands)))
    if rule and rule.experts in rule.sizes:
        leads = ((p, key, index) for p, factors in found[rule.experts].items() for key, index in factors.items())
        choices += routed_choices(choices, {p: i for p, key, i in leads if _is_in_order(rule, rule.experts, *key)})
    shardable = {pair for choice in choices for pair in enumerate(choice.needs + choice.gives)}
    if rule and rule.positions and rule.positions.keys in rule.whole:
        choices += _paired(choices, *(found[label] for label in rule.positions[:2]))
    every = ((position, index) for position in range(count) for index in range(len(factors_of(dims[position]))))
    return tuple(choices), [pair for pair in every if pair not in shardable]


def _is_in_order(rule: Rule, label: Any, outer: Any, factor: Factor) -> bool:
    """Whether a rank holds one range of the label. Attention's queries may also be two, which mirror each other."""
    queries = rule.positions is not None and label == rule.positions.queries
    return outer == 1 and factor == Factor(factor.units, mirrored=factor.mirrored and queries)


def _paired(choices: list[Choice], queries: _Tensors, keys: _Tensors) -> list[Choice]:
    """Each choice that shards an attention's queries, with the keys sharded too, by their outermost factor."""
    leads = {position: next(iter(factors.items()), None) for position, factors in keys.items()}
    if not leads or not all(lead and lead[0][0] == 1 and not lead[0][1].batch for lead in leads.values()):
        return []
    if len({lead[0] for lead in leads.values() if lead}) > 1:
        return []
    found = []
    for choice in choices:
        if choice.slot and not choice.batch and choice.slot[1] in queries.get(choice.slot[0], {}).values():
            placements, count = [*choice.needs, *choice.gives], len(choice.needs)
            for position, lead in leads.items():
                placements[position] = lead[1]  # type: ignore[index]
            found.append(Choice(tuple(placements[:count]), tuple(placements[count:]), choice.slot, paired=True))
    return found


def _locate(rule: Rule, dims: tuple[Dims, ...]) -> tuple[_Found, set[Any]]:
    found: _Found = defaultdict(dict)
    repeated = set()
    for position, (labels, tensor) in enumerate(zip(rule.tensors, dims)):
        first = 0
        for names, factors in zip(labels, tensor):
            label_start = 1
            for label in names:
                if position in found[label]:
                    repeated.add(label)
                inside, start = found[label].setdefault(position, {}), 1
                for index, factor in enumerate(factors):
                    outer = divide(start, label_start)
                    if outer and divide(rule.sizes[label], plain(outer * factor.size)):
                        inside[outer, factor] = first + index
                    start = plain(start * factor.size)
                label_start = plain(label_start * rule.sizes[label])
            first += len(factors)
    return found, repeated


def _fused_shardings(rule: Rule, found: _Found) -> list[dict[int, int]]:
    """The sharding of a fused factor, where each piece is some of its sections and begins with its units."""
    if rule.sections is None or not rule.sections.pieces or rule.sections.whole not in found:
        return []
    wholes = found[rule.sections.whole]
    keys = {tuple(factors) for factors in wholes.values()}
    if len(keys) != 1 or len(only := keys.pop()) != 1:
        return []
    factor, bounds = only[0][1], [0]
    for width in factor.widths:
        bounds.append(plain(bounds[-1] + factor.units * width))
    sharding = {position: factors[only[0]] for position, factors in wholes.items()}
    for start, stop, label in rule.sections.pieces:
        if start not in bounds or stop not in bounds or not found.get(label):
            return []
        section = factor._replace(widths=factor.widths[bounds.index(start) : bounds.index(stop)])
        for position, factors in found[label].items():
            leads = [index for (outer, lead), index in factors.items() if outer == 1 and _begins(section, lead)]
            if not leads:
                return []
            sharding[position] = leads[0]
    return [sharding]


def _begins(section: Factor, lead: Factor) -> bool:
    """Whether sharding `lead` shards the section's units."""
    inner = divide(plain(sum(section.widths)), plain(sum(lead.widths)))
    return bool(inner) and section == lead._replace(widths=tuple(plain(width * inner) for width in lead.widths))
