"""Schedules as data: which rank runs which job when, and how long that takes. No JAX here.

A *job* is one chunk's forward pass (F), backward pass (B) or weight gradient (W) on one
micro-batch. A rank's *order* lists its jobs in the sequence in which it runs them. All ranks run
one program, so they move in lock step, in *ticks*: each runs at most one job in a tick. A *table*
says which job that is, for every tick and rank, and is what the rest of jaxpipe consumes.

  jobs, table, schedule   The data types. `Schedule` holds the orders that a user wrote.
  checker                 Refuses orders that are incomplete or would deadlock.
  round_robin, v_shape    The published schedules, with their papers.
  packing                 Makes a table from complete orders.
  greedy, search          Make a zero-bubble table, for which they also choose when W jobs run.
  forward                 Makes the table of a loop without a backward pass.
  simulator               Times a table, given the cost of each job.
  named                   Builds a schedule from its name, and chooses one for "auto".
"""

from jaxpipe.schedules.forward import forward_only
from jaxpipe.schedules.jobs import Job
from jaxpipe.schedules.named import NAMES, build, choose, contenders, goes_by_costs, placement
from jaxpipe.schedules.packing import tabulate
from jaxpipe.schedules.schedule import Schedule
from jaxpipe.schedules.simulator import Costs, TimedJob, Timeline, simulate
from jaxpipe.schedules.table import Table

__all__ = [
    "NAMES",
    "Costs",
    "Job",
    "Schedule",
    "Table",
    "TimedJob",
    "Timeline",
    "build",
    "choose",
    "contenders",
    "forward_only",
    "goes_by_costs",
    "placement",
    "simulate",
    "tabulate",
]
