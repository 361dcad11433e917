"""How many of a chip's links a collective can keep busy."""

import math

_SHORTEST_RING = 4
"""A shorter line of chips has no link from its end to its start."""


def links_used(devices: float, torus_dims: int, *, pairwise: bool) -> float:
    """The bandwidth of a collective over `devices` neighbouring chips, as a multiple of a link's.

    A chip on a switch has one link. On a torus, the chips fill as many dimensions as they can, and
    send both ways round each. If the data is `pairwise`, as in an all-to-all, it is relayed a
    quarter of the way round each ring on average, and uses up a link at every hop.
    """
    if not torus_dims or devices < _SHORTEST_RING:
        return 1.0
    rings = min(torus_dims, int(math.log2(devices) // math.log2(_SHORTEST_RING)))
    hops = rings * devices ** (1 / rings) / 4 if pairwise else 1
    return 2 * rings / hops
