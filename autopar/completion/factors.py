"""Finds the factors of every tensor dimension, by tying together what the rules say is the same.

A weight's 4096 rows become (8 key heads, 4 queries a head, 128) because reshapes and attention, far downstream, see
them so. After that, sharding a tensor is picking one of its factors.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from autopar.completion.choices import choices_of
from autopar.completion.linearity import passing
from autopar.completion.sequences import Sequences, find_sequences
from autopar.ir.factoring import Factoring
from autopar.ir.graph import Graph, Value, ancestors
from autopar.ir.layout import Dims, Factor, Size
from autopar.ir.sizes import divide, plain
from autopar.rules.rule import Rule


class _Atoms:
    """Union-find over stretches of dimensions. An atom may be refined into two, outer and inner."""

    def __init__(self) -> None:
        self.parents: list[int] = []
        self.sizes: list[Size] = []
        self.children: dict[int, tuple[int, ...]] = {}
        self.frozen: dict[int, Factor] = {}  # atoms whose factor is settled

    def new(self, size: Size, parts: tuple[int, ...] | None = None) -> int:
        atom = len(self.parents)
        self.parents.append(atom)
        self.sizes.append(size)
        if parts is not None:
            self.children[atom] = parts
        return atom

    def settled(self, factor: Factor) -> int:
        atom = self.new(factor.size)
        self.frozen[atom] = factor
        return atom

    def factor(self, leaf: int) -> Factor:
        leaf = self.find(leaf)
        return self.frozen.get(leaf) or Factor(self.sizes[leaf])

    def find(self, atom: int) -> int:
        parents = self.parents
        while parents[atom] != atom:
            parents[atom] = atom = parents[parents[atom]]
        return atom

    def leaves(self, atom: int) -> list[int]:
        atom = self.find(atom)
        return [leaf for part in self.children[atom] for leaf in self.leaves(part)] if atom in self.children else [atom]

    def unify(self, first: Iterable[int], second: Iterable[int]) -> None:
        """Refines two lists of atoms until they are the same, as far as they can be."""
        left, right = list(first)[::-1], list(second)[::-1]
        while left and right:
            a, b = self.find(left[-1]), self.find(right[-1])
            if a == b:
                del left[-1], right[-1]
            elif a in self.children:
                left[-1:] = self.children[a][::-1]
            elif b in self.children:
                right[-1:] = self.children[b][::-1]
            elif self.sizes[a] == self.sizes[b]:
                if a not in self.frozen:
                    self.parents[a] = b
                elif self.frozen.get(b, self.frozen[a]) == self.frozen[a]:
                    self.parents[b] = a
                del left[-1], right[-1]
            elif not (self._refine(a, b) or self._refine(b, a)):
                return

    def _refine(self, atom: int, outer: int) -> bool:
        rest = divide(self.sizes[atom], self.sizes[outer])
        if not rest or atom in self.frozen:
            return False
        self.children[atom] = (outer, self.new(rest))
        return True


def factorize(
    graph: Graph,
    rules: list[Rule | None],
    batch: Mapping[Value, int],
    settled: Mapping[Value, Dims],
    local: bool,
    with_sequences: bool = False,
) -> Factoring:
    """`batch` gives the inputs' batch dimensions; `settled`, the tensors whose factors may not change.

    With `local` inputs the batch stays one factor, since it arrives already split.
    """
    atoms = _Atoms()
    dims: list[list[int]] = [[] for _ in graph.values]
    for value in (value for value in graph.values if value.producer is None):
        if value in settled:
            parts = (tuple(map(atoms.settled, factors)) for factors in settled[value])
            dims[value.index] = list(map(atoms.new, value.shape, parts))
        else:
            dims[value.index] = [_fresh(atoms, size) for size in value.shape]
        if local and value in batch and value.shape[batch[value]] != 1:
            dims[value.index][batch[value]] = atoms.settled(Factor(value.shape[batch[value]]))
    sliced: list[tuple[int, list[tuple[Size, Size, int]]]] = []
    for op, rule in zip(graph.ops, rules):
        if rule is None:
            for result in op.results:
                dims[result.index] = [_fresh(atoms, size) for size in result.shape]
            continue
        named = _tie(atoms, dims, (*op.operands, *op.results), len(op.operands), rule)
        if rule.sections and rule.sections.whole in named:
            pieces = [(start, stop, named.get(label, -1)) for start, stop, label in rule.sections.pieces]
            sliced.append((named[rule.sections.whole], pieces))
    for gradient, value in graph.gradient_of.items():
        for pair in zip(dims[gradient.index], dims[value.index]):
            atoms.unify(pair[:1], pair[1:])
    fused = _fuse(atoms, sliced, graph.hint)
    stored = {leaf for value in graph.parameters.values() for atom in dims[value.index] for leaf in atoms.leaves(atom)}
    samples = {
        max(atoms.leaves(dims[value.index][dim]), key=lambda leaf: graph.hint(atoms.sizes[leaf]))
        for value, dim in batch.items()
        if value.shape[dim] not in (0, 1)
    }
    for whole, lead in [*fused, *reversed(fused)]:
        if samples & (both := {atoms.find(whole), atoms.find(lead)}):
            samples |= both
    samples -= stored

    def merit(leaf: int) -> tuple[bool, int]:
        return leaf not in stored, graph.hint(atoms.sizes[leaf])

    sequences = Sequences()
    if with_sequences:
        sequences = find_sequences(graph, rules, lambda x, dim: atoms.leaves(dims[x.index][dim]), samples, merit)
    mirrored = sequences.ordered - stored

    described: dict[int, tuple[tuple[Factor, ...], list[int]]] = {}

    def describe(atom: int) -> tuple[tuple[Factor, ...], list[int]]:
        if atom not in described:
            leaves = atoms.leaves(atom)
            factors = (atoms.factor(leaf)._replace(batch=leaf in samples, mirrored=leaf in mirrored) for leaf in leaves)
            described[atom] = tuple(factors), leaves
        return described[atom]

    factored = [tuple([describe(atom)[0] for atom in atoms_of]) for atoms_of in dims]
    families = [tuple([leaf for atom in atoms_of for leaf in describe(atom)[1]]) for atoms_of in dims]
    choices, blocked, known = [], set[int](), dict[Any, Any]()
    per_sample = (value for value in graph.values if not samples.isdisjoint(families[value.index]))
    exact = ancestors([*graph.outputs.values(), *per_sample])  # the rest serve only the parameters' gradients
    for op, rule in zip(graph.ops, rules):
        values = (*op.operands, *op.results)
        sets = passing(op, rule, op not in exact) if rule and rule.linear else ()
        key = (rule, len(op.operands), tuple([factored[value.index] for value in values]), sets)
        found = known.get(key) or known.setdefault(key, choices_of(*key))
        choices.append(found[0])
        if op.operands:
            blocked.update(families[values[position].index][index] for position, index in found[1])
    return Factoring(factored, families, choices, frozenset(blocked), sequences.families)


def _fresh(atoms: _Atoms, size: Size) -> int:
    return atoms.new(size, () if size == 1 else None)


def _tie(atoms: _Atoms, dims: list[list[int]], values: tuple[Value, ...], operands: int, rule: Rule) -> dict[Any, int]:
    """Gives the results their atoms, and returns each label's."""
    named: dict[Any, int] = {}

    def atom_of(label: Any) -> int:
        return named[label] if label in named else named.setdefault(label, atoms.new(rule.sizes[label]))

    for value, labels in zip(values[:operands], rule.tensors):
        for atom, names in zip(dims[value.index], labels):
            if len(names) != 1 or named.setdefault(names[0], atom) != atom:
                atoms.unify([atom], map(atom_of, names))
    for value, labels in zip(values[operands:], rule.tensors[operands:]):
        dims[value.index] = [
            atom_of(names[0]) if len(names) == 1 else atoms.new(size, tuple(map(atom_of, names)))
            for size, names in zip(value.shape, labels)
        ]
    return named


def _fuse(
    atoms: _Atoms, sliced: list[tuple[int, list[tuple[Size, Size, int]]]], hint: Callable[[Size], int]
) -> list[tuple[int, int]]:
    """Makes a fused factor of each dimension that is tiled by pieces with one leading factor; lists it with that."""
    by_whole: dict[int, list[tuple[Size, Size, int]]] = defaultdict(list)
    for whole, pieces in sliced:
        if len(leaves := atoms.leaves(whole)) == 1:
            by_whole[leaves[0]] += pieces
    fused: dict[int, int] = {}
    # Smaller ones first, since a piece may be fused itself.
    for whole, pieces in sorted(by_whole.items(), key=lambda item: hint(atoms.sizes[item[0]])):
        stops = {start: stop for start, stop, _ in pieces}
        leads = [next(iter(atoms.leaves(atom)), -1) if atom >= 0 else -1 for *_, atom in pieces]
        if len(stops) < 2 or -1 in leads or any(stops[start] != stop for start, stop, _ in pieces):
            continue
        factors = {start: atoms.factor(lead) for (start, *_), lead in zip(pieces, leads)}
        units, position, widths = atoms.factor(leads[0]).units, 0, list[Size]()
        while position in stops:
            inner = divide(plain(stops[position] - position), factors[position].size)
            widths += [plain(width * inner) for width in factors[position].widths]
            position = stops.pop(position)
        if stops or position != atoms.sizes[whole] or any(atoms.factor(lead).units != units for lead in leads):
            continue
        factor, leads = Factor(units, tuple(widths)), [fused.get(lead, lead) for lead in leads]
        if atoms.frozen.setdefault(atoms.find(whole), factor) == factor:
            for lead in leads:
                if atoms.sizes[lead] == atoms.sizes[leads[0]]:
                    atoms.unify([leads[0]], [lead])
            fused[atoms.find(whole)] = leads[0]
    return list(fused.items())
