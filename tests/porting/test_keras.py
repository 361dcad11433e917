"""Keras 3 trains as under `jax.jit`, with only the decorator added."""

import jax
import numpy as np
from ported import run_section


def test_the_porting_page(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    # The list of weights starts with the embedding, and has six for each layer.
    page = run_section("Keras", layers=r"^([1-9]|1\d|2[0-4])$")
    first = [variable.value for variable in page["model"].non_trainable_variables]
    seeds = zip(first, jax.device_get(page["state"][1]), strict=True)
    assert first and not any(np.array_equal(old, new) for old, new in seeds)
