"""Holds what vLLM's own models make of a written folder against the float model it came from."""

import json
import re

import pretend_hopper
import torch

# What published configs hold and vLLM asks for, though transformers does not save it.
PUBLISHED = {"topk_method": "noaux_tc", "score_func": "sigmoid", "norm_topk_prob": True}
PUBLISHED |= {"first_k_dense_replace": 1, "head_dim": 64, "rotary_dim": 32}


def complete_config(folder):
    file = folder / "config.json"
    config = json.loads(file.read_text())
    for part in config, config.get("text_config") or {}:
        if any("expert" in key for key in part):
            part |= PUBLISHED | part
    file.write_text(json.dumps(config))


def floats_of(model):
    dtypes = torch.float16, torch.bfloat16, torch.float32
    return {name: each for name, each in model.named_parameters() if each.dtype in dtypes}


def unset_in(model):
    """The weights and scales that found no tensor. Scales for inputs are made but need none."""
    return {
        name
        for name, each in model.named_parameters()
        if each.numel() and not each.is_meta and re.search("(weight|scales?|zeros|packed)$", name)
        if not re.search("input_|[qkv]_scale|prob_scale", name) and pretend_hopper.is_unset(each)
    }


class Original:
    def __init__(self, folder):
        model = pretend_hopper.load(folder)
        self.floats, self.unset = floats_of(model), unset_in(model)

    def check(self, folder, bound):
        """Every parameter must be loaded, no code taken for a float, and no global scale lost."""
        model = pretend_hopper.load(folder)
        assert not unset_in(model) - self.unset, sorted(unset_in(model) - self.unset)[:3]
        for name, values in floats_of(model).items():
            if name in self.floats and values.ndim > 1 and not values.is_meta:
                expected = self.floats[name].float()
                error = (values.float() - expected).norm() / expected.norm()
                assert not error > bound, f"{name} is off by {error:.2g}"
            if name.endswith(("weight_global_scale", "weight_scale_2")) and values.numel() > 1:
                is_fused = "w2_" not in name
                assert not is_fused or (values == values[..., :1]).all(), f"{name} differs"
        return model
