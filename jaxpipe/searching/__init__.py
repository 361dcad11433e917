"""Finding the fastest mesh and options that fit, by planning only a few of very many.

A *setting* is a mesh with a value for each option that the search may vary.

  request       What the caller asks for.
  planner       Traces the step once, and plans it in any setting.
  space         Lists the settings.
  profile       Compiles a few small trials, to learn what the step computes, sends and holds.
  estimates     Gives every setting's time and memory in closed form, from the profile.
  explorer      Plans the settings in the order of their promise.
  corrections   Learns from each plan how the estimates err.
  budget        Says when to stop.
  candidates    The result, which has only real plans. `code` and `scatter` help to print it.
  shortage      The error if nothing fits.
"""

import warnings
from collections.abc import Sequence

from jaxpipe.errors import JaxpipeError
from jaxpipe.searching.budget import Budget
from jaxpipe.searching.candidates import Candidate, Candidates
from jaxpipe.searching.estimates import Estimator
from jaxpipe.searching.explorer import Explorer
from jaxpipe.searching.planner import Planned, Planner
from jaxpipe.searching.profile import Profile
from jaxpipe.searching.request import Request
from jaxpipe.searching.shortage import explain_shortage
from jaxpipe.searching.space import Space

__all__ = ["Candidate", "Candidates", "Request", "find_candidates"]

_FASTEST_KEPT = 10
"""The result has this many of the fastest candidates, and the fastest on each other mesh."""


def find_candidates(request: Request, time_limit: float, progress: bool) -> Candidates:
    budget = Budget(time_limit, progress)
    try:
        space = Space(Planner(request, budget))
    except (JaxpipeError, ValueError) as error:
        error.add_note(
            f"If this is about the mesh: the search makes it, with the axes {request.axes}. Name "
            "any other in sizes, and leave mesh= out of a shard_map."
        )
        raise
    if not (settings := list(space.settings(request.devices))):
        raise space.why_empty()
    explorer = Explorer(Estimator(space, Profile.of(space)), settings)
    explorer.run()
    if not (fitting := explorer.fitting()):
        raise explain_shortage(explorer)

    for warning in fitting[0].warned:
        warnings.warn(warning, stacklevel=3)
    return Candidates(_worth_showing(fitting), request, explorer.tally(), space.obstacle)


def _worth_showing(fitting: Sequence[Planned]) -> list[Candidate]:
    kept: list[Candidate] = []
    meshes, seen = set(), set()
    for each in fitting:
        # Options that make no difference to this step give the same plan twice.
        mesh = each.setting.sizes
        figures = mesh, each.plan.seconds, each.plan.memory
        if figures not in seen and (len(kept) < _FASTEST_KEPT or mesh not in meshes):
            kept.append(each.candidate)
        meshes.add(mesh)
        seen.add(figures)
    return kept
