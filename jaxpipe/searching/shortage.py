"""The error for a step that fits in no way."""

from jaxpipe.errors import JaxpipeError
from jaxpipe.report.names import count, size
from jaxpipe.searching.candidates import described
from jaxpipe.searching.estimates import Estimator
from jaxpipe.searching.explorer import Explorer

_MOST_DOUBLINGS = 10

_TRIES, _MOST_PLANS = 3, 12
"""For each number of devices, and for all."""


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
    lines = [
        f"Nothing fits on {count(request.devices, 'device')}. Of each {hardware.name}'s "
        f"{size(hardware.memory)}, margin={request.margin:g} leaves {size(request.usable)}.",
        f"The nearest candidate needs {size(memory.total)}: {described(nearest.candidate)}.",
        f"That is {', '.join(f'{size(n)} of {name}' for name, n in largest if n > 0)}.",
    ]
    if nearest.plan.host.total > hardware.host_memory:
        host = nearest.plan.host.total
        lines.append(f"It also needs {size(host)} of the host's {size(hardware.host_memory)}.")
    lines.append(_with_more_devices(estimator))
    if explorer.is_out_of_time:
        lines.append("The time ran out, so a longer time_limit may still find one.")
    if "donate_argnums" not in request.fixed and estimator.space.trains:
        lines.append("Without donate_argnums, the old state and the new are held at once.")
    return JaxpipeError("\n".join(lines))


def _with_more_devices(estimator: Estimator) -> str:
    """Tries doubling the devices, the powers of two, and the numbers halfway between those."""
    given = tried = estimator.space.request.devices
    most, plans = given << _MOST_DOUBLINGS, 0
    counts = {n << shift for n in (given, 1, 3) for shift in range(most.bit_length())}
    for tried in sorted(n for n in counts if given < n <= most):
        if not (settings := list(estimator.space.settings(tried, only_lean=True))):
            continue
        larger = Explorer(estimator, settings)
        if found := larger.first_that_fits(_TRIES):
            return (
                f"The fewest devices that would do are {tried:,}, with "
                f"{size(found.plan.memory.total)} on each: {described(found.candidate)}."
            )
        if (plans := plans + len(larger.planned)) >= _MOST_PLANS:
            break
    return (
        f"Nothing was found on up to {tried:,} devices either. Name an axis in in_specs that "
        "splits the weights or the sequence, or put jax.checkpoint around each layer."
    )
