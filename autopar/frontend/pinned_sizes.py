"""Notices the dimensions for whose every size a model needs a new program, and which line is the cause.

    for t in range(x.shape[1]): ...         # the program for length 12 holds for no other length

Such a dimension gets no symbol in later traces, which are quicker for it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from autopar.capture.shapes import Shapes
from autopar.frontend.batch_split import Shape

Dimension = tuple[str, int]  # an input's name, and one of its dimensions


class PinnedSizes:
    def __init__(self) -> None:
        self.fixed: set[Dimension] = set()
        self.causes: dict[Dimension, str] = {}  # of those, and of the ones for which a symbolic trace failed
        self._pinned: dict[Dimension, set[int]] = defaultdict(set)  # the sizes whose programs hold for no other
        self._general: set[Dimension] = set()  # those for which some program does

    def record(self, traced: Shapes, shapes: Mapping[str, Shape], symbolic: Mapping[Dimension, int]) -> None:
        for number in set(symbolic.values()):
            dimensions = [each for each in symbolic if symbolic[each] == number]
            others = list(_nearby(shapes, dimensions, symbolic))
            if any(traced.bind(other) is not None for other in others):
                self._general.update(dimensions)
                continue
            for name, dim in dimensions:
                self._pinned[name, dim].add(shapes[name][dim])
                # One size may be a corner, like the length 2 of `x[:, 1:]`. So may a few, if others were none.
                if len(self._pinned[name, dim]) > (3 if (name, dim) in self._general else 1):
                    self.fixed.add((name, dim))
                    [(place, _)] = Counter(map(traced.excluded_by, others)).most_common(1)
                    self.causes[name, dim] = f"what {place or 'the model'} does depends on that size"

    def record_failure(self, dimensions: Iterable[Dimension], error: Exception) -> None:
        first_line = str(error).partition("\n")[0]
        cause = f"with a symbol for that size, compiling failed ({type(error).__name__}: {first_line})"
        self.causes |= dict.fromkeys(dimensions, cause)


def _nearby(
    shapes: Mapping[str, Shape], dimensions: list[Dimension], symbolic: Iterable[Dimension]
) -> Iterator[dict[str, Shape]]:
    """Other sizes for `dimensions`. The last ones double all symbols, since one may have to follow another."""
    changes = [(dimensions, 1, step) for step in (1, -1, 2, -2, 8, 64)]
    changes += [(each, factor, 0) for each in (dimensions, list(symbolic)) for factor in (2, 3)]
    for changed, factor, step in changes:
        yield {
            name: tuple(factor * size + step if (name, dim) in changed else size for dim, size in enumerate(shape))
            for name, shape in shapes.items()
        }
