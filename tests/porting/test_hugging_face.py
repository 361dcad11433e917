"""Hugging Face's Flax models train as under `jax.jit`, with only the decorator added."""

import jax
import jax.numpy as jnp
import manual
import numpy as np
import optax
import pytest
import transformers
from flax.training.train_state import TrainState
from helpers import check_training, rank_of
from jax.sharding import PartitionSpec as P
from ported import PAGE, assert_pipelined, run_section

import jaxpipe as jp

ROWS, VOCABULARY, WIDTH = 16, 40, 16
BY_COLUMN, BY_ROW = P(None, "model"), P("model", None)


@pytest.fixture(autouse=True)
def restore_clip(monkeypatch):
    """The porting page replaces `jnp.clip` for T5."""
    monkeypatch.setattr(jnp, "clip", jnp.clip)


def padded(seed, length):
    """Token ids and their mask, with rows of unequal lengths."""
    random = np.random.default_rng(seed)
    mask = np.arange(length) < random.integers(2, length + 1, (ROWS, 1))
    return (random.integers(1, VOCABULARY, mask.shape) * mask).astype("int32"), mask.astype("int32")


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_positions=8, n_embd=WIDTH, n_layer=4, n_head=2
    )
    ids, mask = padded(0, 7)
    batch = {
        "inputs": {"input_ids": ids[:, :-1], "attention_mask": mask[:, :-1]},
        "labels": ids[:, 1:],
        "weights": mask[:, 1:],
    }
    # GPT-2's kernels are stored transposed.
    specs = {"(c_attn|c_fc)/kernel": BY_ROW, "c_proj/kernel": BY_COLUMN}
    return transformers.FlaxGPT2LMHeadModel, config, batch, specs


def t5():
    [repair] = [code for code in manual.blocks(PAGE, "python") if "a_max" in code]
    exec(repair, {"jnp": jnp})
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=WIDTH, d_kv=8, d_ff=32, num_layers=2, num_heads=2
    )
    (source, source_mask), (target, mask) = padded(0, 6), padded(1, 6)
    inputs = {
        "input_ids": source,
        "attention_mask": source_mask,
        "decoder_input_ids": target[:, :-1],
        "decoder_attention_mask": mask[:, :-1],
    }
    batch = {"inputs": inputs, "labels": target[:, 1:], "weights": mask[:, 1:]}
    specs = {"/(q|k|v|wi)/kernel": BY_COLUMN, "/(o|wo)/kernel": BY_ROW}
    return transformers.FlaxT5ForConditionalGeneration, config, batch, specs


def bert():
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        max_position_embeddings=8,
        hidden_size=WIDTH,
        intermediate_size=32,
        num_hidden_layers=4,
        num_attention_heads=2,
    )
    ids, mask = padded(0, 6)
    hidden = mask * (np.random.default_rng(1).random(mask.shape) < 0.3)
    inputs = {"input_ids": np.where(hidden, 1, ids), "attention_mask": mask}
    batch = {"inputs": inputs, "labels": ids, "weights": hidden}
    specs = {
        "/(query|key|value|intermediate/dense)/kernel": BY_COLUMN,
        "/output/dense/kernel": BY_ROW,
    }
    return transformers.FlaxBertForMaskedLM, config, batch, specs


def train_step(state, key, batch):
    dropout_key, key = jax.random.split(key)

    def loss_fn(params):
        outputs = state.apply_fn(
            **batch["inputs"], params=params, dropout_rng=dropout_key, train=True
        )
        losses = optax.softmax_cross_entropy_with_integer_labels(outputs.logits, batch["labels"])
        return jnp.sum(losses * batch["weights"]) / jnp.sum(batch["weights"])

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), key, loss, grads


@pytest.mark.parametrize("make", [gpt2, t5, bert])
def test_a_model_trains_as_under_jit(make):
    model_class, config, batch, specs = make()
    model = model_class(config, _do_init=False)  # Under jit, that takes far less time.
    params = jax.jit(lambda key: model.init_weights(key, (1, 1)))(jax.random.PRNGKey(0))
    state = TrainState.create(apply_fn=model.__call__, params=params, tx=optax.sgd(0.1))
    mesh = jp.make_mesh(pipe=2, data=2, model=2)

    step, (state, key, *_) = check_training(
        train_step,
        mesh,
        (state, jax.random.PRNGKey(1)),
        batch,
        microbatches=4,
        in_specs=(jp.rules(specs), None, P("data")),
    )

    assert_pipelined(step.plan(state, key, batch), layers=r"/(h|block|layer)/\d+/.*kernel")
    assert {0, 1} <= {rank_of(leaf, mesh) for leaf in jax.tree.leaves(state.params)}


def test_the_porting_page():
    run_section("Hugging Face", layers=r"/h/\d+/")
