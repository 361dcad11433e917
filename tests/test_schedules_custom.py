"""A user's own schedule: the checker, the table made from it, and its simulation."""

import random
import re

import pytest

from jaxpipe import JaxpipeError
from jaxpipe.schedules import Costs, Job, Schedule, forward_only, simulate, tabulate


def jobs(*ranks):
    """Reads "F01 B01" as the forward and backward jobs of chunk 0 on micro-batch 1."""
    return [[(kind, int(c), int(i)) for kind, c, i in rank.split()] for rank in ranks]


GPIPE = jobs("F00 F01 B00 B01", "F10 F11 B10 B11")


def test_a_schedule_is_a_value():
    schedule = Schedule(GPIPE, name="mine")
    assert (schedule.ranks, schedule.microbatches, schedule.placement) == (2, 2, (0, 1))
    assert not schedule.splits_backward
    assert schedule.jobs[1][2] == Job("B", 1, 0)
    assert {schedule} == {Schedule([[list(job) for job in order] for order in GPIPE], "mine")}
    with pytest.raises(AttributeError):
        schedule.name = "other"


@pytest.mark.parametrize(
    ("orders", "message"),
    [
        ([], "no ranks"),
        ("gpipe", "The schedule is a str"),
        ([("F", 0, 0), ("B", 0, 0)], "Rank 0 lists 'F', which is not a job"),
        (jobs("F00 B00", ""), "Rank 1 has no jobs"),
        (jobs("F00 X00"), "Job ('X', 0, 0) on rank 0 has the unknown kind"),
        ([[("F", 0, -1)]], "Job ('F', 0, -1) on rank 0 has a bad number"),
        ([[("F", 0.0, 0)]], "Job ('F', 0.0, 0) on rank 0 has a bad number"),
        (jobs("F00 B00 B00"), "runs job ('B', 0, 0) twice"),
        (jobs("F00 F01 B00"), "No rank runs job ('B', 0, 1)"),
        (jobs("F00 B00", "F20 B20"), "No rank runs job ('F', 1, 0)"),
        (jobs("F00 B00 W00", "F10 B10"), "No rank runs job ('W', 1, 0)"),
        ([[("F", 0, 0), ("B", 10**15, 10**15)]], "No rank runs job ('B', 0, 0)"),
        (jobs("F00", "B00"), "Job ('B', 0, 0) is on rank 1, but chunk 0 also runs on rank 0"),
        (jobs("B00 F00"), "Move ('F', 0, 0) ahead of ('B', 0, 0) on rank 0"),
        (jobs("F00 B00 W00", "F10 W10 B10"), "Move ('B', 1, 0) ahead of ('W', 1, 0) on rank 1"),
        (
            jobs("F00 B00 F01 B01", "F10 F11 B10 B11"),
            "rank 1 stops at job ('F', 1, 1), which needs ('F', 0, 1)",
        ),
    ],
)
def test_the_checker_names_the_job_at_fault(orders, message):
    with pytest.raises(JaxpipeError, match=re.escape(message)):
        Schedule(orders)


def finishes(orders, chunks):
    """Runs the orders naively, from the definitions."""
    queues, done = [list(order) for order in orders], set()

    def ready(kind, c, i):
        needs = {"F": [("F", c - 1)], "B": [("F", c), ("B", c + 1)], "W": [("B", c)]}[kind]
        return all((k, d, i) in done for k, d in needs if 0 <= d < chunks)

    while runnable := [queue for queue in queues if queue and ready(*queue[0])]:
        done.update(queue.pop(0) for queue in runnable)
    return not any(queues)


def test_the_checker_refuses_exactly_the_orders_that_deadlock():
    rng, outcomes = random.Random(0), set()
    for _ in range(500):
        ranks = rng.randint(1, 4)
        owners = [*range(ranks), *rng.choices(range(ranks), k=rng.randint(0, 3))]
        rng.shuffle(owners)
        chunks = range(len(owners))
        path = [("F", c) for c in chunks] + [(k, c) for c in chunks[::-1] for k in "BW"]
        serial = [(kind, c, i) for i in range(rng.randint(1, 3)) for kind, c in path]
        orders = [[job for job in serial if owners[job[1]] == rank] for rank in range(ranks)]
        for order in rng.choices(orders, k=2):
            order.insert(rng.randrange(len(order)), order.pop(rng.randrange(len(order))))
        outcomes.add(finishes(orders, len(owners)))
        if finishes(orders, len(owners)):
            assert Schedule(orders).placement == tuple(owners)
        else:
            with pytest.raises(JaxpipeError, match="deadlock"):
                Schedule(orders)
    assert outcomes == {True, False}


def test_alternation_wins_a_tie():
    assert tabulate(Schedule(GPIPE), Costs((1, 1), (1, 1), (1, 1))).period == 2


def test_earliest_packing_wins_where_alternation_would_stall():
    classic = Schedule(jobs("F00 F01 B00 F02 B01 B02", "F10 B10 F11 B11 F12 B12"))
    costs = Costs((1, 1), (1, 1), (0, 0))
    table = tabulate(classic, costs)
    assert (table.period, simulate(table, costs).duration) == (1, 8)


def test_a_tick_lasts_as_long_as_its_slowest_job():
    costs = Costs(forward=(1, 2), backward=(9, 9), weight=(9, 9), whole=(3, 4), tick=0.5)
    result = simulate(tabulate(Schedule(GPIPE), costs), costs)
    assert result.duration == (1 + 2 + 2) + (4 + 4 + 3) + 6 * 0.5
    assert result.idle == (19 - 8, 19 - 12)
    assert result.efficiency == pytest.approx(10 / 19)
    assert result.spans[1:3] == ((0, ("F", 0, 1), 1.5, 2.5), (1, ("F", 1, 0), 1.5, 3.5))
    assert result.peak_activations == (2, 2)


def test_activations_live_until_the_last_backward_job():
    costs = Costs((0,), (0,), (0,))
    late = tabulate(Schedule(jobs("F00 B00 F01 B01 W00 W01")), costs)
    assert simulate(late, costs).peak_activations == (2,)
    assert simulate(forward_only((0,), 4), costs).peak_activations == (0,)


@pytest.mark.parametrize("backward", [(1,), (1, -1), (1, float("nan"))])
def test_bad_costs_are_refused(backward):
    with pytest.raises(JaxpipeError, match=r"Costs\.backward"):
        Costs((1, 1), backward, (1, 1))
