"""`make_mesh` in one process."""

import jax
import pytest

import jaxpipe as jp


def test_axes_keep_their_order_and_one_takes_the_rest():
    mesh = jp.make_mesh(data=-1, pipe=2, model=2)
    assert mesh.shape_tuple == (("data", jax.device_count() // 4), ("pipe", 2), ("model", 2))


@pytest.mark.skipif(jax.default_backend() == "tpu", reason="A TPU's order follows its links.")
def test_ranks_are_far_apart_and_the_last_axis_is_neighbours():
    ids = jp.make_mesh(data=2, pipe=2, model=2).device_ids
    assert ids.tolist() == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]


def test_a_small_mesh_leaves_devices_out():
    assert jp.make_mesh(pipe=3).size == 3


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({}, "positive size"),
        ({"pipe": 0}, "positive size"),
        ({"pipe": 2.0}, "positive size"),
        ({"pipe": -1, "data": -1}, "At most one"),
        ({"pipe": 64, "data": 64}, "needs 4096 devices"),
        ({"pipe": 7, "data": -1}, "7 doesn't divide"),
    ],
)
def test_sizes_that_cannot_be_met(sizes, message):
    with pytest.raises(jp.JaxpipeError, match=message):
        jp.make_mesh(**sizes)
