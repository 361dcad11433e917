"""What the processes run. A launch is slow, so each job holds many checks, and reports on each."""

import faulthandler
import hashlib
import os
import shutil
import signal
import sys
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import manual
import numpy as np
import optax
import pytest
from damage import flip_a_bit
from helpers import assert_close, lm_loss, mlp, mlp_loss, regression, tokens, transformer
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from launcher import TIME_LIMIT, report

import jaxpipe as jp
from benchmarks.launch import join
from jaxpipe.selftest import __main__ as selftest
from jaxpipe.selftest import trial

HEARTBEAT_SECONDS = 10
OPTIMIZER = optax.sgd(0.1, momentum=0.9)


def make_state():
    """Layer 0 has no partner of its shape, so other ranks hold padding. Gains are weakly typed."""
    params = jax.tree.map(lambda x: 2 * jnp.asarray(x), mlp([4] + [8] * 8))
    for layer, key in zip(params, jax.random.split(jax.random.key(1), 8), strict=True):
        layer["b"] = 0.1 * jax.random.normal(key, layer["b"].shape)
    extras = {"key": jax.random.key(0), "count": 0, "gain": jnp.full(8, 1.0)}
    return params, OPTIMIZER.init(params), extras


def train(params, state, extras, batch, rate):
    key, noise = jax.random.split(extras["key"])
    batch = batch | {"y": batch["y"] + 0.1 * jax.random.normal(noise, batch["y"].shape)}
    loss, grads = jp.value_and_grad(mlp_loss, microbatches=4)(params, batch)
    updates, state = OPTIMIZER.update(jax.tree.map(lambda g: rate * g, grads), state)
    extras = {"key": key, "count": extras["count"] + 1, "gain": extras["gain"] / 2}
    return optax.apply_updates(params, updates), state, extras, loss


def batch(number):
    return regression(16, inputs=4, seed=2 * number)


def decorate(mesh, **options):
    specs = None, None, None, P("data") if "data" in mesh.shape else None, None
    return jp.parallelize(mesh, in_specs=specs, donate_argnums=(0, 1, 2), **options)(train)


plain = jax.jit(train)


def on_one_device(steps):
    state = make_state()
    for number in range(steps):
        *state, loss = plain(*state, batch(number), 1.0)
    return (*state, loss)


def abstract_state(step):
    return step.place(*jax.eval_shape(make_state), batch(0), 1.0)[:3]


def from_own_rows(tree, mesh):
    sharding = NamedSharding(mesh, P("data"))

    def join(whole):
        regions = sharding.addressable_devices_indices_map(whole.shape).values()
        rows = np.unique([np.arange(len(whole))[region[0]] for region in regions])
        return jax.make_array_from_process_local_data(sharding, whole[rows], whole.shape)

    return jax.tree.map(join, tree)


def data_across_hosts():
    """Every rank has devices on half of the hosts, or on all."""
    return Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "pipe"))


def events(name):
    seen = []
    jax.monitoring.register_event_listener(lambda event, **_: seen.append(name in event))
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **__: seen.append(name in event)
    )
    return seen


def trains(mesh, **options):
    """Returns the step, and its state after two steps."""
    step = decorate(mesh, **options)
    state = step.init(make_state, batch(0), 1.0)
    assert_close(state, jax.jit(make_state)())
    *state, loss = step(*state, batch(0), 1.0)
    second = from_own_rows(batch(1), mesh) if "data" in mesh.shape else batch(1)
    compiles = events("backend_compile")
    *state, loss = step(*state, second, 1.0)
    assert not any(compiles)
    assert float(loss) == pytest.approx(float(on_one_device(2)[-1]), rel=1e-5)
    assert_close((*state, loss), on_one_device(2))
    return step, tuple(state)


def pipe_across_hosts():
    mesh = jp.make_mesh(data=-1, pipe=jax.process_count())
    assert [{d.process_index for d in rank} for rank in mesh.devices.T] == [
        {i} for i in range(jax.process_count())
    ]
    step, state = trains(mesh, schedule="interleaved")
    assert any(not leaf.addressable_shards for leaf in jax.tree.leaves(state[0]))
    jp.save(f"saved_on_{jax.process_count()}", state)

    if jax.process_count() == 2:
        state = jp.restore("saved_on_4", abstract_state(step))
    placed = step.place(*state, batch(2), 1.0)
    compiles = events("backend_compile")
    results = step(*placed)
    assert not any(compiles)
    assert_close(results, on_one_device(3))

    # The process that holds none of a donated leaf must refuse it too.
    stale = [results[0][0], placed[0][1], *results[0][2:]]
    with pytest.raises(jp.JaxpipeError, match=r"params\[1\]\['b'\] has been deleted"):
        step(stale, *results[1:3], batch(3), 1.0)


def data_across():
    step, state = trains(data_across_hosts())
    jp.save(path := f"data_on_{jax.process_count()}", state)
    assert_close(step(*jp.restore(path, state), batch(2), 1.0), on_one_device(3))


def spanning_or_not():
    """A tied table whose length the ranks don't divide."""
    mesh, params = jp.make_mesh(pipe=jax.process_count(), data=-1), transformer(4, 8, 2, 21, True)
    fn, batch = jp.value_and_grad(lm_loss, microbatches=4), tokens(8, vocabulary=21)
    for span, schedule in (True, "eager_1f1b"), (True, "zb_h1"), (False, "eager_1f1b"):
        step = jp.parallelize(mesh, in_specs=(None, P("data")), schedule=schedule, span=span)(fn)
        assert any(chunk.spans for chunk in step.plan(params, batch).ranks[0].chunks) == span
        assert_close(step(params, batch), jax.jit(fn)(params, batch))


def moves():
    mesh = jp.make_mesh(pipe=2, data=2)
    first, last = (Mesh(devices, ("data",)) for devices in mesh.devices)
    odd = np.array([0x8000, 0x0001, 0x7FA1, 0x3F80] * 2, "uint16").view(jnp.bfloat16)
    keys = jax.random.split(jax.random.key(1), 4)
    tree = {"w": np.arange(32, dtype="float32").reshape(4, 8), "odd": odd, "keys": keys}
    tree |= {"scalar": 2.5, "key": keys[0], "empty": np.zeros((0, 2), "bool")}
    moved = tree
    for to, spec in [(first, P("data")), (last, P(None, "data")), (data_across_hosts(), P("pipe"))]:
        targets = dict.fromkeys(tree, NamedSharding(to, P())) | {"w": NamedSharding(to, spec)}
        moved = jp.reshard(moved, targets)
        assert all(moved[k].sharding.is_equivalent_to(targets[k], moved[k].ndim) for k in tree)
        spread = jp.reshard(moved["w"], mesh)
        assert spread.sharding.shard_shape((4, 8)) in [(2, 4), (1, 8), (4, 2)]
        np.testing.assert_array_equal(jp.gather(spread), tree["w"])
    assert moved["scalar"].weak_type
    got = jp.gather(moved)
    assert got.pop("odd").tobytes() == tree.pop("odd").tobytes()
    assert_close(got, jax.tree.map(jnp.asarray, tree))

    local = jax.device_put(np.ones(4), jax.local_devices()[0])
    with pytest.raises(jp.JaxpipeError, match="make_array_from_process_local_data"):
        jp.reshard(local, mesh)


def disagreements():
    mesh, me = jp.make_mesh(pipe=2, data=2), jax.process_index()
    x = jp.reshard(np.ones(4, "float32"), mesh)
    with pytest.raises(jp.JaxpipeError, match="Processes 0 and 1 have different programs"):
        jp.parallelize(mesh, donate_argnums=0)(lambda x: x * (me + 2))(x)
    add = jp.parallelize(mesh, donate_argnums=0)(lambda x, rows: x + rows)
    with pytest.raises(jp.JaxpipeError, match="rows differs between processes 0 and 1"):
        add(x, np.full(4, me, "float32"))
    x = add(x, np.ones(4, "float32"))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(jax.experimental.multihost_utils, "process_allgather")
        x = add(x, np.ones(4, "float32"))
    np.testing.assert_array_equal(jp.gather(x), 3)


def own_rows():
    """The manual's two ways to load a batch, on meshes whose model axis crosses processes."""
    code = "".join(manual.blocks("docs/multihost.md", "python")[1:])
    rows = np.float32([np.random.default_rng(n).normal(size=8) for n in range(32)])
    for shape in (2, 1, 2), (1, 2, 2):
        mesh = Mesh(np.reshape(jax.devices(), shape), ("pipe", "data", "model"))
        step = jp.parallelize(mesh, in_specs=(None, P("data")))(lambda w, x: (w, jnp.sum(x**2, 0)))
        made = globals() | {"mesh": mesh, "train_step": step, "params": 0.0}
        exec(code, made)
        np.testing.assert_array_equal(jp.gather(made["indexed"]), rows)
        assert sorted(jp.gather(made["streamed"]).tolist()) == sorted(rows.tolist())
        assert_close(made["loss"], np.sum(rows**2, 0))


def unequal_replicas():
    """The model axis crosses the processes. Devices hash the large arrays, and NumPy the small."""
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("model", "pipe"))
    is_last = jax.process_index() == jax.process_count() - 1
    state = jp.reshard(np.ones(4, "float32"), mesh)

    def placed(whole):
        sharding = NamedSharding(mesh, P("pipe"))
        return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

    for size in 8, 2**18:
        step = jp.parallelize(mesh, donate_argnums=0)(lambda s, batch: s + batch["x"][1])
        same = np.ones(size, "float32")
        same[0] = -np.nan if is_last else np.nan
        other = same.copy()
        other[-1] += is_last * 2**-23
        with pytest.raises(jp.JaxpipeError, match=r"batch\['x'\] differs between devices"):
            step(state, {"a": placed(same), "x": placed(other)})
        state = step(state, {"a": placed(same), "x": placed(same)})
    np.testing.assert_array_equal(jp.gather(state), 3)

    # Later calls compare nothing, so this makes a result whose replicas have drifted apart.
    drifted = np.ones_like(same) + is_last * np.float32(2**-20)
    state = step(state, {"a": placed(same), "x": placed(drifted)})
    assert float(jp.parallelize(mesh)(jnp.mean)(state)) == pytest.approx(4)


def nan_on_one_rank():
    """Only the last process holds the result with the NaN, and all must raise."""

    @jp.parallelize(jp.make_mesh(pipe=2, data=2), in_specs=(None, P("data")))
    def step(params, batch):
        _, grads = jp.value_and_grad(mlp_loss, microbatches=2)(params, batch)
        return [grads[0]["w"], jnp.log(grads[1]["w"])]

    with jax.debug_nans(), pytest.raises(FloatingPointError, match=r"result\[1\].* is log"):
        step(mlp([8] * 3), regression(4))


def damage():
    """Only the last process needs the leaf that can't be read."""
    last = NamedSharding(Mesh(jp.make_mesh(pipe=2, data=2).devices[1], ("data",)), P())
    noise = np.random.default_rng(0).normal(size=2**14).astype("float32")
    tree = {"noise": jp.reshard(noise, last), "local": jnp.ones(3), "step": 3}
    jp.save("whole", tree)
    assert_close(jp.restore("whole", tree), tree)
    with pytest.raises(jp.JaxpipeError, match="overwrite=True"):
        jp.save("whole", tree)
    if jax.process_index() == 0:
        files = Path(shutil.copytree("whole", "cut")).glob("ocdbt.*/d/*")
        os.truncate(max(files, key=os.path.getsize), 100)
    sync_global_devices("truncated")
    with pytest.raises(jp.JaxpipeError, match=r"like\['noise'\] from the checkpoint at cut"):
        jp.restore("cut", tree)


def flipped_bit():
    """It is restored to one process, to both in halves, and to both whole."""
    mesh = jp.make_mesh(pipe=2, data=2)
    noise = np.random.default_rng(0).integers(2**32, size=2**18, dtype="uint32")
    jp.save("flipped", {"noise": jp.reshard(noise, mesh), "seed": jax.process_index()})
    last = Mesh(mesh.devices[1], ("data",))
    places = (
        NamedSharding(last, P("data")),
        NamedSharding(mesh, P("pipe")),
        NamedSharding(mesh, P()),
    )
    likes = [{"noise": jp.reshard(noise, place), "seed": 5} for place in places]
    for like in likes:
        assert_close(jp.restore("flipped", like), {"noise": noise, "seed": 0})
    if jax.process_index() == 0:
        flip_a_bit(Path("flipped"), noise[-100:-96])
    sync_global_devices("flipped")
    for like in likes:
        with pytest.raises(jp.JaxpipeError, match=r"like\['noise'\] differs from its checksum"):
            jp.restore("flipped", like)


def digest_of_a_transformer():
    specs = jp.rules({r"/(q|k|v|up)$": P(None, "model"), r"/(out|down)$": P("model", None)})
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))

    @jp.parallelize(jp.make_mesh(pipe=2, model=2), in_specs=(specs, None, None))
    def step(params, state, tokens):
        loss, grads = jp.value_and_grad(lm_loss, microbatches=4)(params, tokens)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = transformer(2, tied=True)
    text = step.lower(params, jax.eval_shape(optimizer.init, params), tokens(8)).as_text()
    return hashlib.sha256(text.encode()).hexdigest()


def run(*checks):
    for check in checks:
        try:
            check()
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)  # A plain exit would wait for the others.
        report(check.__name__, True)


def four():
    run(pipe_across_hosts, data_across, spanning_or_not, own_rows)
    report("digest", digest_of_a_transformer())


def two():
    run(
        pipe_across_hosts,
        data_across,
        spanning_or_not,
        moves,
        disagreements,
        unequal_replicas,
        nan_on_one_rank,
        damage,
    )
    run(flipped_bit)
    report("digest", digest_of_a_transformer())


def cached_step():
    jax.config.update("jax_compilation_cache_dir", "cache")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    step = decorate(jp.make_mesh(pipe=2))
    lowered, hits = step.lower(*abstract_state(step), batch(0), 1.0), events("cache_hits")
    jax.stages.Lowered.compile(lowered)  # The step's own method keeps out of the cache.
    report("cache_hit", any(hits))
    return step


def losses(step, state, numbers):
    found = []
    for number in numbers:
        *state, loss = step(*state, batch(number), 1.0)
        found.append(float(loss).hex())
    return tuple(state), found


def killed():
    import orbax.checkpoint as ocp

    step = cached_step()
    state, _ = losses(step, step.init(make_state, batch(0), 1.0), range(2))
    jp.save("latest", {"state": state, "step": 2})
    state, found = losses(step, state, range(2, 6))
    report("losses", found)
    if jax.process_index() == 1:
        ocp.type_handlers.ArrayHandler.serialize = lambda *_: signal.raise_signal(signal.SIGKILL)
    jp.save("latest", {"state": state, "step": 6}, overwrite=True)


def resumed():
    step = cached_step()
    saved = jp.restore("latest", {"state": abstract_state(step), "step": 0})
    state, found = losses(step, saved["state"], range(saved["step"], 6))
    report("losses", found)
    jp.save("latest", {"state": state, "step": 6}, overwrite=True)
    report("saved", jp.restore("latest", {"step": 0}))
    if jax.process_index() == 0:
        signal.raise_signal(signal.SIGKILL)
    losses(step, state, range(6, 1000))


def pages():
    jax.distributed.initialize = lambda: None  # Done below, on loopback.
    report("loss", float(manual.run("docs/multihost.md")["loss"]))
    report("kept", manual.run("docs/checkpoints.md")["manager"].all_steps())


def wrong_on_the_last():
    if jax.process_index() == 1:
        trial.largest_error = lambda *_: (1e-3, "['embed']")
    report("status", selftest.main(["--only=gpipe"]))


if __name__ == "__main__":
    job, *numbers = sys.argv[1:]
    faulthandler.dump_traceback_later(TIME_LIMIT - 5, exit=True)  # Even if the test is killed.
    join(*map(int, numbers), heartbeat_timeout_seconds=HEARTBEAT_SECONDS)
    globals()[job]()
