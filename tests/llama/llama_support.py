"""Tiny models of five families, and a way to run them through llama.cpp's C API."""

import ctypes
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import gguf
import numpy as np

import nibblas
from bench.llama import files
from bench.models.llama_cpp import library

HIDDEN, VOCABULARY, HEADS, EXPERTS, TOP_K = 256, 96, (8, 2, 32), 4, 2
PROMPT = np.random.default_rng(1).integers(VOCABULARY, size=14).tolist()


def norms(*names, size=HIDDEN):
    return {f"{name}_norm.weight": (size,) for name in names}


def gpt_oss():
    settings, shapes = files.attention(HIDDEN, *HEADS)
    shapes |= files.gated(HIDDEN, 96, EXPERTS)
    shapes |= {n.replace("weight", "bias"): s[:-1] for n, s in shapes.items() if len(s) > 1}
    shapes |= norms("post_attention") | {"attn_sinks.weight": HEADS[:1]}
    settings |= files.routed(96, EXPERTS, TOP_K) | {"attention.sliding_window": 8}
    return files.Architecture("gpt-oss", settings, [shapes] * 2, VOCABULARY)


def gemma():
    settings, shapes = files.attention(HIDDEN, *HEADS)
    shapes |= files.gated(HIDDEN, 256) | norms("ffn", "post_attention", "post_ffw")
    settings |= {"feed_forward_length": 256, "attn_logit_softcapping": 2.0}
    return files.Architecture("gemma2", settings, [shapes] * 2, VOCABULARY, tied=True)


def deepseek():
    heads, latent, rotary, size = 4, 64, 16, 32
    settings, _ = files.attention(HIDDEN, heads, 1, latent + rotary)
    settings |= files.routed(64, EXPERTS, TOP_K) | {
        "attention.value_length": latent,
        "attention.key_length_mla": size + rotary,
        "attention.value_length_mla": size,
        "attention.q_lora_rank": latent,
        "attention.kv_lora_rank": latent,
        "rope.dimension_count": rotary,
        "feed_forward_length": 128,
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
    }
    shapes = norms("attn", "ffn") | norms("attn_q_a", "attn_kv_a", size=latent)
    shapes |= {
        "attn_q_a.weight": (latent, HIDDEN),
        "attn_q_b.weight": (heads * (size + rotary), latent),
        "attn_kv_a_mqa.weight": (latent + rotary, HIDDEN),
        "attn_k_b.weight": (heads, latent, size),
        "attn_v_b.weight": (heads, size, latent),
        "attn_output.weight": (HIDDEN, heads * size),
    }
    sparse = files.gated(HIDDEN, 64, suffix="_shexp") | {
        "ffn_gate_inp.weight": (EXPERTS, HIDDEN),
        "ffn_gate_up_exps.weight": (EXPERTS, 128, HIDDEN),
        "ffn_down_exps.weight": (EXPERTS, HIDDEN, 64),
    }
    blocks = [shapes | files.gated(HIDDEN, 128), shapes | sparse]
    return files.Architecture("deepseek2", settings, blocks, VOCABULARY)


LLAMA = files.llama(2, VOCABULARY, HIDDEN, 256, HEADS)
MODELS = {
    "llama": (LLAMA, files.q4_k_m),
    "tied llama": (replace(LLAMA, tied=True), lambda name, block: "F16"),
    "qwen3-moe": (files.qwen3_moe(2, VOCABULARY, HIDDEN, 256, HEADS, EXPERTS, 3), files.q4_k_m),
    "gpt-oss": (gpt_oss(), lambda name, block: "MXFP4" if "_exps" in name else "Q8_0"),
    "gemma": (gemma(), lambda name, block: "Q5_K"),
    "deepseek": (deepseek(), lambda name, block: "Q4_0"),
    # nibblas leaves the ternary type to llama.cpp.
    "mixed": (LLAMA, lambda name, block: "TQ2_0" if name[4:6] in ("up", "_k") else "Q4_K"),
}


def write_adapter(path, model, kind):
    """LoRA for every matrix of the first block."""
    writer = gguf.GGUFWriter(path, model.name)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 32)
    rng, kind = np.random.default_rng(2), gguf.GGMLQuantizationType[kind]
    for name, shape in model.blocks[0].items():
        parts = {"a": (32, shape[-1]), "b": (shape[0], 32)} if len(shape) == 2 else {}
        for part, sizes in parts.items():
            values = rng.standard_normal(sizes, np.float32) / 16
            writer.add_tensor(
                f"blk.0.{name}.lora_{part}", files.quantized(values, kind), raw_dtype=kind
            )
    return files.finish(writer, path)


def configured(defaults, settings):
    for name, value in settings.items():
        assert hasattr(defaults, name)
        setattr(defaults, name, value)
    return defaults


@contextmanager
def loaded(path, **settings):
    llama = library()
    model = llama.llama_model_load_from_file(
        bytes(path), configured(llama.llama_model_default_params(), settings)
    )
    assert model
    try:
        yield model
    finally:
        llama.llama_model_free(model)


@contextmanager
def context_of(model, **settings):
    llama = library()
    settings = {"n_ctx": 256, "n_batch": 64, "n_threads": 2, "n_threads_batch": 2} | settings
    context = llama.llama_init_from_model(
        model, configured(llama.llama_context_default_params(), settings)
    )
    assert context
    try:
        yield context
    finally:
        llama.llama_free(context)


def decode(context, tokens, first=0, *, sequences=1, outputs=True):
    """Every token's logits. Each sequence gets the tokens in an order of its own."""
    llama = library()
    batch = llama.llama_batch_init(len(tokens) * sequences, 0, 1)
    batch.n_tokens = len(tokens) * sequences
    for i in range(batch.n_tokens):
        sequence, place = divmod(i, len(tokens))
        batch.token[i], batch.pos[i] = tokens[(place + sequence) % len(tokens)], first + place
        batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = 1, sequence, outputs
    status, rows = llama.llama_decode(context, batch), batch.n_tokens
    llama.llama_batch_free(batch)
    assert status == 0
    if outputs:
        words = llama.llama_vocab_n_tokens(
            llama.llama_model_get_vocab(llama.llama_get_model(context))
        )
        return np.ctypeslib.as_array(llama.llama_get_logits(context), (rows, words)).copy()


def converse(context, **options):
    """A batch that asks for no logits, a prompt, and then a token."""
    decode(context, PROMPT[:2], outputs=False, **options)
    steps = decode(context, PROMPT, 2, **options), decode(context, [5], len(PROMPT) + 2, **options)
    return np.concatenate(steps)


def logits(path, *, loading=None, adapter=None, sequences=1, **settings):
    llama = library()
    with (
        loaded(path, **loading or {}) as model,
        context_of(model, n_seq_max=sequences, **settings) as context,
    ):
        if adapter:
            handle = llama.llama_adapter_lora_init(model, bytes(adapter))
            handles = (llama.llama_adapter_lora_p_ctypes * 1)(handle)
            assert llama.llama_set_adapters_lora(context, handles, 1, (ctypes.c_float * 1)(1)) == 0
        return converse(context, sequences=sequences)


def error(result, expected):
    """The median token's, since rounding may make a router choose otherwise for a few."""
    assert np.isfinite(result).all()
    misses = np.linalg.norm(result - expected, axis=-1)
    return np.median(misses / np.linalg.norm(expected, axis=-1))


@contextmanager
def counting():
    """Gives a counter, which it then fills with the steps that the back end ran meanwhile."""
    steps, before = Counter(), nibblas.llama_cpp.usage()
    yield steps
    steps += {
        step: used.calls - before[step].calls for step, used in nibblas.llama_cpp.usage().items()
    }
