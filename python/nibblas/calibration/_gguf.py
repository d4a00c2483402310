"""The model of a GGUF file: the transformers model that computes what llama.cpp would."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from tokenizers import normalizers
from torch import Tensor

from .. import Checkpoint
from ._conversions import Conversion, renaming
from ._gguf_settings import Header, set_rotations, settings
from ._skeleton import assign, skeleton

_OUTER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}

# Within a block, for a module or else a whole tensor: the first of these that the model has.
_INNER = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_inp": "mlp.gate router.proj",
    "ffn_gate_inp.scale": "router.scale",
    **{
        f"ffn_{part}_exps.weight": "mlp.experts.gate_up_proj experts.gate_up_proj"
        for part in ("gate", "up", "gate_up")
    },
    "ffn_down_exps.weight": "mlp.experts.down_proj experts.down_proj",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}

_ADJACENT_PAIRS = "llama", "mistral3"  # rotate neighbours, where transformers pairs a head's halves
_SHIFTED_NORMS = "gemma", "gemma2", "gemma3"  # store 1 + w
_OPENED_BY_DEFAULT = "llama3", "llama-v3", "llama-bpe", "tekken", "pixtral"  # with BOS


def refusal(checkpoint: Checkpoint, reason: str) -> ValueError:
    return ValueError(
        f"cannot run this GGUF model to calibrate it: {reason}. Measure it with llama.cpp's "
        "llama-imatrix, and give that file with --imatrix in place of --calibrate"
    )


def build(checkpoint: Checkpoint, dtype: torch.dtype) -> tuple[Any, list[Conversion]]:
    """Return the model without weights, and the conversions that make them."""
    header = Header(checkpoint)
    try:
        config = transformers.AutoConfig.for_model(**settings(header))
        model = skeleton(transformers.AutoModelForCausalLM, config, dtype)
        set_rotations(model.model.rotary_emb, header)
        conversions = _conversions(model, header)
    except Exception as error:  # transformers has no one type for settings that it rejects
        raise refusal(checkpoint, " ".join(str(error).split()).rstrip(".")) from error
    for name, bias in list(model.named_parameters()):
        if name.endswith(".bias"):  # a file may have only some of those that one setting adds
            assign(model, name, torch.zeros_like(bias, device="cpu"))
    return model, conversions


def _targets(name: str) -> list[str]:
    module, _, leaf = name.rpartition(".")
    if module in _OUTER:
        return [f"{_OUTER[module]}.{leaf}"]
    if not (match := re.fullmatch(r"blk\.(\d+)\.(.*)", module)):
        return []
    whole = _INNER.get(f"{match[2]}.{leaf}", "").split()
    paths = whole or [f"{path}.{leaf}" for path in _INNER.get(match[2], "").split()]
    return [f"model.layers.{match[1]}.{path}" for path in paths]


def _is_spare(name: str, config: Any) -> bool:
    """Whether the tensor is no weight: rotations, or keys of a block that reads another's."""
    owners = config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0)
    match = re.fullmatch(r"blk\.(\d+)\.attn_(k|v|k_norm)\.weight", name)
    return name.startswith("rope_") or bool(match and int(match[1]) >= owners)


def _conversions(model: Any, header: Header) -> list[Conversion]:
    wanted = model.state_dict()
    groups: dict[str, list[str]] = {}
    for name in sorted(header.tensors):  # which puts gate before up
        if target := next((each for each in _targets(name) if each in wanted), None):
            groups.setdefault(target, []).append(name)
        elif not _is_spare(name, model.config):
            raise ValueError(f"transformers' {type(model).__name__} has no place for {name!r}")

    result = []
    change: Callable[..., Tensor]
    for target, sources in groups.items():
        if len(sources) > 1:
            change = _join
        elif header.architecture in _ADJACENT_PAIRS and re.search(r"\.[qk]_proj\.", target):
            change = partial(_separate_pairs, header.head_size())
        elif header.architecture in _SHIFTED_NORMS and target.endswith("norm.weight"):
            change = _unshift
        elif target.endswith("shared_expert_gate.weight"):
            change = _one_row
        else:
            result.append(renaming(sources[0], target))
            continue
        result.append(Conversion(sources, partial(_named, target, change)))
    return result


def _named(target: str, change: Any, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {target: change(*tensors)}


def _join(*tensors: Tensor) -> Tensor:
    return torch.cat(tensors, 1)


def _separate_pairs(head_size: int, rows: Tensor) -> Tensor:
    return rows.view(-1, head_size // 2, 2, *rows.shape[1:]).transpose(1, 2).flatten(0, 2)


def _unshift(weight: Tensor) -> Tensor:
    return weight - 1


def _one_row(weight: Tensor) -> Tensor:
    return weight.view(1, -1)


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    from transformers.integrations.gguf import GGUF_TOKENIZER_MAPPING, convert_gguf_tokenizer

    metadata = checkpoint.metadata
    names = GGUF_TOKENIZER_MAPPING["tokenizer"].items()
    described = {
        to: metadata[key] for name, to in names if (key := f"tokenizer.{name}") in metadata
    }
    if "tokens" not in described:
        raise ValueError("the file holds no vocabulary")
    backend, _ = convert_gguf_tokenizer(metadata["general.architecture"], described)
    kind = described.get("tokenizer_type")
    if kind == "llama":  # llama.cpp adds the space after each special token too, or never
        backend.pre_tokenizer = None
        is_spaced = described.get("add_prefix_space", True)
        steps = [normalizers.Prepend(" ")] * is_spaced + [normalizers.Replace(" ", "\u2581")]
        backend.normalizer = normalizers.Sequence(steps)
    is_usual = kind == "llama" or described.get("pre_tokenizer_type") in _OPENED_BY_DEFAULT
    ids = {end: metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("bos", "eos")}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=metadata.get("tokenizer.chat_template"),
        add_bos_token=kind == "gemma4" or metadata.get("tokenizer.ggml.add_bos_token", is_usual),
        add_eos_token=False,
        **{f"{end}_token": described["tokens"][id] for end, id in ids.items() if id is not None},
    )
