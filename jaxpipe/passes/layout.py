"""The layout pass: chooses how each value is split over the devices of a rank.

`propagate` spreads the few layouts that the user gave, and `choose` settles by the time model where
they disagree. The pass needs loops with their backward ops and their padding. It leaves the program
as it is, and fills in `layouts`, which the later passes read.
"""

from dataclasses import replace

from jaxpipe.partitioner.choose import choose
from jaxpipe.partitioner.propagate import propagate
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.requests import requests_of


def run(compilation: Compilation) -> Compilation:
    program, target, requests = compilation.program, compilation.target, requests_of(compilation)
    seeds = propagate(program, requests, target.sizes)
    return replace(compilation, layouts=choose(program, seeds, requests, target.timer))
