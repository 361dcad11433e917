"""Which weights to split over the ranks, because keeping each on one rank would cost much padding.

All ranks run one program. If only one rank has an embedding table, every other rank holds padding
of the table's size, and more for its optimizer state. Split over the ranks, the table and its state
take a fraction of that on each. In return the table is gathered once in every step.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from jaxpipe.passes.place.components import Component

SMALLEST_SPLIT = 2**14
"""Bytes. A smaller weight is never worth the collectives that splitting it takes."""

_LARGE = 2**20
"""Bytes. From this size on, a weight that is alone of its shape is split if that saves memory."""

_TOLERATED_PADDING = 1.25
"""Weights are split until a device holds at most this many times what the fullest rank needs."""


def better_split(components: Sequence[Component], ranks: int) -> list[Component]:
    """The components to take off their ranks."""
    # The components in one of these groups will share their variables.
    groups: dict[tuple[Hashable, int], list[Component]] = defaultdict(list)
    counts: Counter[Hashable] = Counter()
    needed: Counter[int] = Counter()
    for component in components:
        if (rank := component.rank) is not None:
            weight_type = component.weight_type
            for _ in component.layers:
                groups[weight_type, counts[weight_type, rank]].append(component)
                counts[weight_type, rank] += 1
                needed[rank] += component.nbytes

    def saving(group: Sequence[Component]) -> float:
        return group[0].nbytes * (1 - len(group) / ranks)

    held: float = sum(group[0].nbytes for group in groups.values())
    found = []
    for group in sorted(groups.values(), key=saving, reverse=True):
        first, size = group[0], group[0].weight.nbytes
        divides = any(length % ranks == 0 for length in first.weight.shape)
        stand_alone = all(len(each.layers) == 1 for each in group)
        if not (first.trained and divides and stand_alone and 2 * len(group) <= ranks):
            continue
        # The gathered weight and its gradient take `2 * size` during the step. So splitting saves
        # memory only if the weight has optimizer state, which stays split.
        is_alone = (first.weight_type, 1) not in groups
        pays = size >= _LARGE and saving(group) > 2 * size and is_alone
        if pays or (size >= SMALLEST_SPLIT and held > _TOLERATED_PADDING * max(needed.values())):
            found += group
            held -= saving(group)
            for rank in range(ranks):
                owns = any(each.rank == rank for each in group)
                needed[rank] += first.nbytes * len(group) // ranks - first.nbytes * owns
    return found
