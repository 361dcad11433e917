"""Schedules as data: who runs which job, in what order, and how long that takes. No JAX here."""

from jaxpipe.schedules.forward import forward_only
from jaxpipe.schedules.jobs import MAX_JOBS, Job
from jaxpipe.schedules.named import NAMES, build, choose, placement
from jaxpipe.schedules.packing import tabulate
from jaxpipe.schedules.schedule import Schedule
from jaxpipe.schedules.simulator import Costs, Span, Timeline, simulate
from jaxpipe.schedules.table import Table

__all__ = [
    "MAX_JOBS",
    "NAMES",
    "Costs",
    "Job",
    "Schedule",
    "Span",
    "Table",
    "Timeline",
    "build",
    "choose",
    "forward_only",
    "placement",
    "simulate",
    "tabulate",
]
