"""Pretrained GPT-2 is fine-tuned on real text in two processes, with the GPU's form of the loop.

`make test-finetuning` runs this. It downloads 550 MB, and writes 3.5 GB to a temporary folder.
"""

import functools
import importlib
import re
import shutil
import signal

import jax
import manual
import numpy as np
import optax
import pytest
from launcher import launch_as_on_gpus

MODEL = "openai-community/gpt2"
STEPS, SAVED, ROWS, LENGTH, RATE = 6, 3, 4, 32, 5e-5
SECONDS = 1200

pytestmark = pytest.mark.timeout(3 * SECONDS)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(manual.ROOT / "examples")
    return importlib.import_module


def finetune(folder, **options):
    """The processes, and the losses that the first one printed."""
    flags = (
        f"--pretrained={MODEL} --pipe=2 --data=1 --model=1 --steps={STEPS} --batch={ROWS} "
        f"--length={LENGTH} --microbatches=4 --learning-rate={RATE} --output=tuned "
        f"--checkpoint=run --save-every={SAVED}"
    )
    arguments = ["finetune_gpt2", *flags.split()]
    processes = launch_as_on_gpus(arguments, folder, 2, devices=1, seconds=SECONDS, **options)
    assert all(process["guards_as_on_gpus"] for process in processes)
    printed = re.findall(r"^step +(\d+)/\d+  loss (\S+)", processes[0].log, re.MULTILINE)
    return processes, {int(step): float(loss) for step, loss in printed}


def on_one_device(example):
    """The losses of an unbroken run in plain JAX, and the first batch's with its last weights."""
    script, gpt2, windows = example("finetune_gpt2"), example("gpt2"), example("common").windows
    folder = script.find_model(MODEL)
    config, tokens = script.load_config(folder), script.tokenize(script.read_text(None), folder)
    loss_fn = functools.partial(gpt2.loss_fn, config)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = jax.device_put(script.load_params(folder, config))
    state, losses = optimizer.init(params), {}
    for number in range(1, STEPS + 1):
        params, state, loss = step(params, state, windows(tokens, number, ROWS, LENGTH))
        losses[number] = float(loss)
    return losses, float(jax.jit(loss_fn)(params, windows(tokens, 1, ROWS, LENGTH)))


def test_the_losses_are_one_devices_also_after_a_kill_and_a_resume(example, tmp_path):
    example("finetune_gpt2").find_model(MODEL)
    killed, before = finetune(tmp_path, kill_at=f"step {SAVED + 1:4}/")
    assert killed[1].code == -signal.SIGKILL and killed[0].code != 0, killed[0].log

    resumed, after = finetune(tmp_path, first_seed=3)
    assert [process.code for process in resumed] == [0, 0], resumed[0].log
    assert list(after) == list(range(SAVED + 1, STEPS + 1))
    written = float(re.search(r"before, (\S+) from tuned", resumed[0].log)[1])
    shutil.rmtree(tmp_path / "run")

    want, want_written = on_one_device(example)
    print(f"\n{'step':>4}{'one device':>12}{'killed':>12}{'resumed':>12}")
    for step, loss in want.items():
        print(f"{step:4}{loss:12.6f}{before.get(step, ''):>12}{after.get(step, ''):>12}")
    print(f"The first batch with the last weights: {want_written:.6f}, and {written} as written.")
    for losses in before, after:
        np.testing.assert_allclose([*losses.values()], [want[step] for step in losses], rtol=1e-5)
    assert after[SAVED + 1] == before[SAVED + 1]
    assert written == pytest.approx(want_written, rel=1e-5)


def test_the_whole_selftest_passes_there(tmp_path):
    arguments = ["jaxpipe.selftest", f"--folder={tmp_path}"]
    first, second = launch_as_on_gpus(arguments, tmp_path, 2, devices=2, seconds=SECONDS)
    print(table := first.log.rpartition("====")[2])
    assert first["guards_as_on_gpus"] and (first.code, second.code) == (0, 0), first.log
    assert re.findall(r"^(.*?) +skipped ", table, re.MULTILINE) == ["cuDNN attention"]
