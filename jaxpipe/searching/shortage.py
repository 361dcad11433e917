"""The error for a step that fits in no way."""

from jaxpipe.errors import JaxpipeError
from jaxpipe.report.limits import device_limit, host_limit
from jaxpipe.report.names import count, size
from jaxpipe.schedules.jobs import LIMITS
from jaxpipe.searching.budget import OutOfTime
from jaxpipe.searching.candidates import described
from jaxpipe.searching.estimates import Estimator
from jaxpipe.searching.explorer import Explorer

_MOST_DOUBLINGS = 10

_LEAST_SECONDS = 10.0
"""A shorter time limit is raised to this, to find how many devices would do."""


def explain_shortage(explorer: Explorer) -> JaxpipeError:
    estimator, request = explorer.estimator, explorer.estimator.space.request
    if not explorer.planned:
        first = next(iter(explorer.refusals.values()))
        return JaxpipeError(f"Every setting that was tried is refused. The first: {first}")
    nearest = min(explorer.planned.values(), key=lambda each: each.plan.memory.total)
    memory, hardware = nearest.plan.memory, request.hardware
    parts = {
        "weights and optimizer state": memory.state,
        "gradients": memory.gradients,
        "stashed activations": memory.stash,
        "other arguments": memory.arguments - memory.state,
        "temporaries": memory.total - memory.arguments - memory.gradients - memory.stash,
    }
    largest = sorted(parts.items(), key=lambda item: -item[1])
    devices, host = count(request.devices, "device"), nearest.plan.host.total
    lines = [
        f"No setting that fits on {devices} was found within the time_limit."
        if explorer.is_out_of_time
        else f"Nothing fits on {devices}."
    ]
    allowance = request.allowance(nearest.candidate.sizes)
    if host > allowance.host:
        lines.append(f"Each needs {size(host)} on its host. {host_limit(allowance, hardware)}")
    lines += [
        f"Of each {hardware.name}'s {size(allowance.device)}, margin={request.margin:g} leaves "
        f"{size(request.usable(nearest.candidate.sizes))}. {device_limit(allowance)}".rstrip(),
        f"The nearest candidate needs {size(memory.total)}: {described(nearest.candidate)}.",
        f"That is {', '.join(f'{size(n)} of {name}' for name, n in largest if n > 0)}.",
        _with_more_devices(estimator),
    ]
    if (
        request.fixed.keys().isdisjoint(("donate_argnums", "donate_argnames"))
        and estimator.space.trains
    ):
        lines.append("Without donate_argnums, the old state and the new are held at once.")
    return JaxpipeError("\n".join(lines))


def _with_more_devices(estimator: Estimator) -> str:
    """Tries doubling the devices, the powers of two, and the numbers halfway between those."""
    space = estimator.space
    budget, given = space.planner.budget, space.request.devices
    budget.raise_limit_to(_LEAST_SECONDS)
    most, tried = min(given << _MOST_DOUBLINGS, LIMITS["devices"]), given
    counts = {n << shift for n in (given, 1, 3) for shift in range(most.bit_length())}
    for devices in sorted(n for n in counts if given < n <= most):
        budget.report(f"nothing fits, so trying {devices:,} devices", is_news=False)
        settings = list(space.settings(devices, only_lean=True))
        try:
            found = Explorer(estimator, settings).first_that_fits() if settings else None
        except OutOfTime:
            return f"Nor was one found on up to {tried:,} devices, within the time_limit."
        if found:
            return (
                f"The fewest devices that would do are {devices:,}, with "
                f"{size(found.plan.memory.total)} on each: {described(found.candidate)}."
            )
        tried = devices
    return (
        f"Nothing was found on up to {tried:,} devices either. Name an axis in in_specs that "
        "splits the weights or the sequence, or put jax.checkpoint around each layer."
    )
