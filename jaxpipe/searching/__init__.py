"""Finding the fastest mesh and options that fit, by planning only a few of very many.

`planner` traces the step once, and plans it in any setting. `space` lists the settings. A few trial
compilations give the step's `profile`, from which `estimates` gives every setting's time and memory
in closed form, with bounds. `explorer` plans the settings in the order of their promise, and
`corrections` learns from each plan how the estimates err. Only plans are returned, as `candidates`.
If none fits, `shortage` explains why. `budget` says when to stop.
"""

import warnings

from jaxpipe.errors import JaxpipeError
from jaxpipe.searching.budget import Budget
from jaxpipe.searching.candidates import Candidate, Candidates
from jaxpipe.searching.estimates import Estimator
from jaxpipe.searching.explorer import Explorer
from jaxpipe.searching.planner import Planner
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
    # Options that make no difference to this step give the same plan twice.
    distinct = {(x.setting.sizes, x.plan.seconds, x.plan.memory): x for x in reversed(fitting)}
    kept, meshes = list[Candidate](), set()
    for each in (x for x in fitting if x in distinct.values()):
        if len(kept) < _FASTEST_KEPT or each.setting.sizes not in meshes:
            kept.append(each.candidate)
            meshes.add(each.setting.sizes)
    return Candidates(kept, request, explorer.tally(), space.obstacle)
