"""Tiny float models to calibrate, as folders and as GGUF files, with a tokenizer."""

import json
from functools import cache
from pydoc_data.topics import topics

import gguf
import numpy as np
import tiny_models
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from bench.llama import files

PROSE = "".join(topics.values())
VOCABULARY, BOS, EOS = 320, 1, 2
SPECIAL = ["<pad>", "<s>", "</s>", "<user>", "<assistant>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


@cache
def _trained():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([PROSE[:5000]], trainer)
    return backend.to_str()


def tokenizer(*, bos=True, template=TEMPLATE):
    backend = Tokenizer.from_str(_trained())
    if bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def write_folder(folder, kind="llama", *, bos=True, template=TEMPLATE, **changes):
    """A bf16 checkpoint of one of transformers' model types, named as the hub would have it."""
    tiny_models.write(folder, *tiny_models.published(kind, **{"vocab_size": VOCABULARY} | changes))
    tokenizer(bos=bos, template=template).save_pretrained(folder)
    return folder


HIDDEN, INNER, HEADS, EXPERTS = 64, 96, (4, 2, 16), 4


def _norms(*names, size=HIDDEN):
    return {f"{name}_norm.weight": (size,) for name in names}


def _family(name, *extras, settings=(), heads=HEADS, experts=(), blocks=2, tied=False):
    common, shapes = files.attention(HIDDEN, *heads)
    shapes |= _norms("ffn") | files.gated(HIDDEN, INNER, *experts)
    common |= {"feed_forward_length": INNER, "rope.freq_base": 500.0}
    common |= files.routed(INNER, *experts, 2) if experts else {}
    for extra in extras:
        shapes |= extra
    return files.Architecture(name, common | dict(settings), [shapes] * blocks, VOCABULARY, tied)


def _gemma4(*extras, settings=(), shared=0, plain_values=True):
    """Blocks that slide and blocks that do not, with heads of two sizes."""
    slides = [True, False] * (1 + shared // 2)
    settings = dict(settings) | {
        "attention.sliding_window": 5,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": shared,
        "attention.head_count_kv": [2 if each or plain_values else 1 for each in slides],
        "feed_forward_length": [INNER] * 2 + [2 * INNER] * shared,
        "attention.key_length_swa": 16,
        "attention.value_length_swa": 16,
        "rope.dimension_count_swa": 16,
        "rope.freq_base_swa": 70.0,
    }
    blocks = []
    for block, is_sliding in enumerate(slides):
        size = 16 if is_sliding else 32
        heads = 4, settings["attention.head_count_kv"][block], size
        shapes = _family("", _POST_NORMS, *extras, heads=heads).blocks[0]
        shapes |= _norms("attn_q", "attn_k", size=size) | {"layer_output_scale.weight": (1,)}
        shapes |= files.gated(HIDDEN, settings["feed_forward_length"][block])
        if not (is_sliding or plain_values):
            del shapes["attn_v.weight"]
        blocks.append(shapes)
    common = _family("", heads=(4, 2, 32), settings=settings).settings
    return files.Architecture("gemma4", common, blocks, VOCABULARY, tied=True)


_WIDE = 4, 2, 32  # heads that do not divide the hidden size among them
_BIASES = {"attn_q.bias": (64,), "attn_k.bias": (32,), "attn_v.bias": (32,)}
_HEAD_NORMS = _norms("attn_q", "attn_k", size=32)
_POST_NORMS = _norms("post_attention", "post_ffw")
_SHARED = files.gated(HIDDEN, 128, suffix="_shexp") | {"ffn_gate_inp_shexp.weight": (HIDDEN,)}
_LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
_YARN = _LINEAR | {"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 64}
_EPSILON = "attention.layer_norm_rms_epsilon"  # which llama.cpp forgets to read for qwen2vl
_SECTIONS = {"rope.dimension_sections": [6, 5, 5, 0]}
_PER_LAYER = {
    "inp_gate.weight": (32, HIDDEN),
    "proj.weight": (HIDDEN, 32),
    "post_norm.weight": (HIDDEN,),
}
_GEMMA_EXPERTS = {
    "ffn_gate_inp.weight": (EXPERTS, HIDDEN),
    "ffn_gate_inp.scale": (HIDDEN,),
    "ffn_gate_up_exps.weight": (EXPERTS, 64, HIDDEN),
    "ffn_down_exps.weight": (EXPERTS, HIDDEN, 32),
    "ffn_down_exps.scale": (EXPERTS,),
    **{f"{n}.weight": (HIDDEN,) for n in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")},
}

# Each with the shapes of its tensors outside the blocks, beyond the usual three.
GGUF_MODELS = {
    "llama": (_family("llama", heads=_WIDE), {"rope_freqs.weight": (16,)}),
    "llama with biases": (
        _family("llama", _BIASES, {"ffn_up.bias": (INNER,)}, settings=_LINEAR, tied=True),
        {},
    ),
    "mixtral": (_family("llama", experts=[EXPERTS], settings={"attention.sliding_window": 4}), {}),
    "mistral3": (
        _family(
            "mistral3",
            heads=_WIDE,
            settings=_YARN
            | {"rope.scaling.original_context_length": 8, "attention.temperature_scale": 0.5}
            | {"rope.scaling.yarn_log_multiplier": 0.7, "rope.scaling.yarn_beta_slow": 0.1},
        ),
        {},
    ),
    "qwen2": (_family("qwen2", _BIASES, settings=_YARN, tied=True), {}),
    "qwen2vl": (
        _family(
            "qwen2vl", _BIASES, settings={"rope.dimension_sections": [2, 3, 3, 0], _EPSILON: 1e-9}
        ),
        {},
    ),
    "qwen2moe": (
        _family(
            "qwen2moe",
            _BIASES,
            _SHARED,
            experts=[EXPERTS],
            settings={"expert_shared_feed_forward_length": 128},
        ),
        {},
    ),
    "qwen3": (_family("qwen3", _HEAD_NORMS, heads=_WIDE), {}),
    "qwen3vl": (_family("qwen3vl", _HEAD_NORMS, heads=_WIDE, settings=_SECTIONS), {}),
    "qwen3moe": (_family("qwen3moe", _HEAD_NORMS, heads=_WIDE, experts=[EXPERTS]), {}),
    "qwen3vlmoe": (
        _family("qwen3vlmoe", _HEAD_NORMS, heads=_WIDE, experts=[EXPERTS], settings=_SECTIONS),
        {},
    ),
    "gemma": (_family("gemma", heads=_WIDE, tied=True), {}),
    "gemma2": (
        _family(
            "gemma2",
            _POST_NORMS,
            heads=_WIDE,
            settings={"attention.sliding_window": 5, "attn_logit_softcapping": 2.0},
            tied=True,
        ),
        {},
    ),
    "gemma3": (
        _family(
            "gemma3",
            _POST_NORMS,
            _HEAD_NORMS,
            heads=_WIDE,
            settings=_LINEAR | {"attention.sliding_window": 5},
            blocks=7,
            tied=True,
        ),
        {},
    ),
    "gemma4": (
        _gemma4(_PER_LAYER, settings={"embedding_length_per_layer_input": 32}, shared=2),
        {
            "rope_freqs.weight": (16,),
            "per_layer_token_embd.weight": (VOCABULARY, 4 * 32),
            "per_layer_model_proj.weight": (4 * 32, HIDDEN),
            "per_layer_proj_norm.weight": (32,),
        },
    ),
    "gemma4 with experts": (
        _gemma4(
            _GEMMA_EXPERTS,
            settings=files.routed(32, EXPERTS, 2) | {"embedding_length_per_layer_input": 0},
            plain_values=False,
        ),
        {"rope_freqs.weight": (16,)},
    ),
}


def _add_tokenizer(writer):
    model = json.loads(_trained())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
    writer.add_token_types([3] * len(SPECIAL) + [1] * (VOCABULARY - len(SPECIAL)))
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_add_bos_token(True)
    writer.add_chat_template(TEMPLATE)


def write_gguf(path, name="llama", dtype=np.float16, *, model=None, **options):
    """One of `GGUF_MODELS`. Vectors and routers are f32, as is usual. Returns the first part."""
    model, outer = model or GGUF_MODELS[name][0], GGUF_MODELS[name][1]
    writer = gguf.GGUFWriter(path, model.name, **options)
    _add_tokenizer(writer)
    settings = {"block_count": len(model.blocks), "context_length": 512, "embedding_length": HIDDEN}
    settings |= {_EPSILON: 1e-3} | model.settings
    for key, value in settings.items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        add.get(type(value), writer.add_array)(f"{model.name}.{key}", value)

    table = VOCABULARY, HIDDEN
    shapes = outer | {"token_embd.weight": table} | _norms("output")
    shapes |= {} if model.tied else {"output.weight": table}
    shapes |= {f"blk.{i}.{k}": v for i, block in enumerate(model.blocks) for k, v in block.items()}
    random = np.random.default_rng(0)
    for key, shape in shapes.items():
        values = random.standard_normal(shape, np.float32)
        if len(shape) == 1:
            values = values / 4 + (not key.endswith(("bias", "shexp.weight")))
        else:
            values = (values / shape[-1] ** 0.5).astype(np.float32 if "_inp" in key else dtype)
        writer.add_tensor(key, values)
    files.finish(writer, path)
    return writer.format_shard_names(path)[0]
