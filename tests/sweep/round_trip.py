"""Holds what plain transformers makes of a written folder against the float model it came from."""

import copy
import warnings

import torch
import transformers

TOKENS = torch.arange(4, 20)[None]


def token_error(found, expected):
    """That of the median token, since a rounding may send a few to other experts."""
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).nanmedian())


def distance(values, expected):
    return float((values.float() - expected.float()).norm() / expected.float().norm().clamp(1e-30))


def load(folder, **options):
    """The model, and the names of the tensors that it lacked or had no use for."""
    [name] = transformers.PretrainedConfig.get_config_dict(folder)[0]["architectures"]
    with warnings.catch_warnings(action="ignore"):
        model, report = getattr(transformers, name).from_pretrained(
            folder, output_loading_info=True, **options
        )
    return model.requires_grad_(False), {str(key) for keys in report.values() for key in keys}


def outputs(model):
    """What the model makes of some tokens."""
    inputs = {"input_ids": TOKENS}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        return model(**inputs)[0].float()


def weights_of(model, original):
    """The model's values under the original's names, whatever modules a loader has put there."""
    found = dict(model.state_dict())
    for name, module in original.named_modules():
        if isinstance(module, torch.nn.Linear) and f"{name}.qweight" in found:
            packed = model.get_submodule(name)
            inputs = torch.eye(module.in_features, dtype=model.dtype)
            found[f"{name}.weight"] = (packed(inputs) - packed(0 * inputs)).T
        elif f"{name}.0.gate_proj.weight" in found and hasattr(module, "gate_up_proj"):
            experts = model.get_submodule(name)  # Llama 4's, which are held transposed
            both = [torch.cat([each.gate_proj.weight, each.up_proj.weight]).T for each in experts]
            found[f"{name}.gate_up_proj"] = torch.stack(both)
            found[f"{name}.down_proj"] = torch.stack([each.down_proj.weight.T for each in experts])
    return found


class Original:
    def __init__(self, folder):
        self.model, self.unmatched = load(folder)
        try:
            found = outputs(self.model)  # Sound is left out: its length depends on the weights.
            self.runs = bool(found.isfinite().all()) and self.model.config.model_type != "vits"
        except Exception:  # it wants pixels or sound, or the shrinking left it inconsistent
            self.runs = False

    def check(self, folder, bound, **options):
        """Some weights must differ from the original's, and each by less than `bound`."""
        model, unmatched = load(folder, **options)
        assert not unmatched - self.unmatched, sorted(unmatched - self.unmatched)[:3]
        result = outputs(model) if self.runs else None  # which may unpack the weights
        if hasattr(model, "ct_decompress_hook"):
            model.hf_quantizer.compressor.decompress_model(model)
        found, errors = weights_of(model, self.model), {}
        expected = self.model.state_dict()
        for name, weight in expected.items():
            if name not in self.unmatched and weight.is_floating_point():
                assert name in found, f"{name} is not there"
                if not torch.equal(found[name].to(weight.dtype), weight):
                    errors[name] = distance(found[name], weight)
                    assert errors[name] < bound, f"{name} is off by {errors[name]:.2g}"
        assert errors, "nothing was quantized"
        if self.runs:  # The float model, given the same values, must compute the same.
            twin = copy.deepcopy(self.model)
            twin.load_state_dict({name: found[name] for name in errors}, strict=False)
            twin = twin if model.dtype == twin.dtype else twin.to(model.dtype)
            expected = outputs(twin)  # by the median token, since a rounding may reroute a few
            error = float(((result - expected).norm(dim=-1) / expected.norm(dim=-1)).nanmedian())
            assert not error > 0.25, f"the outputs are off by {error:.2g}"
