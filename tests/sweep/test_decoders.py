"""Every type of decoder, as calibration opens it and has it write, and as `eval` runs it."""

import os
from unittest import mock

import pytest
import round_trip
import tiny
import torch
from source_checks import distance_when_writing, in_f32, unlocated

import nibblas
from nibblas.calibration import _blocks
from nibblas.calibration._model import open_model
from nibblas.evaluation._transformers_model import TransformersModel

pytestmark = pytest.mark.skipif(
    not os.environ.get("NIBBLAS_STRESS"), reason="`make test-loaders` runs it"
)

GAPS = {
    **dict.fromkeys(
        ("hrm_text", "lara_mini", "molmo2", "molmo3", "param2moe", "sarvam_moe"),
        "transformers splits a stored layer between parameters",
    ),
    "rwkv": "transformers mixes up the rows of a batch that takes one token each",
}
UNREACHED = {"trocr": "text alone never runs its cross-attention"}


@pytest.fixture
def decoder(kind, request):
    """The folder, the model as transformers loads it but widened to f32, and its logits."""
    if not tiny.is_decoder(kind):
        pytest.skip("not a decoder")
    folder = request.getfixturevalue("model")
    try:
        original, unmatched = round_trip.load(folder)
        logits = original.float()(round_trip.TOKENS, use_cache=False).logits
    except Exception as error:  # many want other inputs, or settings that a tiny model lacks
        pytest.skip(f"transformers does not run it on text: {error!r}")
    if unmatched:
        pytest.skip(f"transformers does not read what it wrote, such as {min(unmatched)}")
    return folder, original, logits


def predicts_the_next_token(model):
    is_causal = getattr(model.config, "causal", True)  # XLM generates even if it is not
    return model.can_generate() and is_causal and not model.config.is_encoder_decoder


def test_calibration_runs_it_as_transformers_does(kind, decoder, scratch, request):
    if kind in GAPS:
        request.applymarker(pytest.mark.xfail(reason=GAPS[kind], strict=True))
    folder, original, expected = decoder
    if not predicts_the_next_token(original):
        with pytest.raises(ValueError, match="not a decoder"):
            open_model(folder, scratch)
        return

    source = open_model(folder, scratch)
    logits = in_f32(source)(round_trip.TOKENS, use_cache=False).logits
    assert round_trip.distance(logits, expected) < 1e-4
    assert source.model(round_trip.TOKENS, use_cache=False).logits.isfinite().all()
    placed = source.checkpoint.layers.keys() - unlocated(source)
    reached = {source.model.get_parameter(source.locate(name).parameter) for name in placed}
    matrices = [(n, p) for n, p in source.blocks.named_parameters() if p.ndim > 1]
    assert not [n for n, p in matrices if min(p.shape[-2:]) >= 32 and p not in reached]
    try:
        original.generate(round_trip.TOKENS[:1, :1], max_new_tokens=3, do_sample=False)
    except Exception as error:
        pytest.skip(f"transformers does not generate with it: {error!r}")
    start = original(round_trip.TOKENS[:, :8], use_cache=False).logits
    if round_trip.distance(start, expected[:, :8]) > 1e-3:
        pytest.skip("it looks ahead in a prompt, so a plain pass is no reference for writing")
    assert distance_when_writing(source, 8) < 0.1


@pytest.mark.parametrize("options", [{"format": "int4-g32"}, {"bits": 5}], ids=["fixed", "mixed"])
def test_calibration_reaches_its_layers(kind, options, decoder, scratch, monkeypatch):
    folder, original, _ = decoder
    if not predicts_the_next_token(original):
        pytest.skip("not a decoder")
    if kind in UNREACHED:
        pytest.skip(UNREACHED[kind])
    try:
        nibblas.plan_checkpoint(folder, loader="nibblas", **options)
    except ValueError as error:
        pytest.skip(f"it is refused without calibration too: {error}")
    windows = torch.randint(4, 20, (16, 16), generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(nibblas.calibration, "samples", lambda *_: windows)
    with mock.patch.object(_blocks, "round_matrix", wraps=_blocks.round_matrix) as rounding:
        nibblas.quantize_checkpoint(
            folder, scratch / "out", calibrate=True, loader="nibblas", **options
        )
    plain = {call.args[1].name for call in rounding.call_args_list}
    plain -= {call.args[1].name for call in rounding.call_args_list if len(call.args) > 3}
    assert rounding.call_count
    assert not plain

    source, output = open_model(folder, scratch), nibblas.open_checkpoint(scratch / "out")
    exact, errors = in_f32(source)(windows, use_cache=False).logits, []
    for is_calibrated in True, False:
        model = in_f32(source)
        for name in {call.args[1].name for call in rounding.call_args_list}:
            for each in source.checkpoint.layers[name].members or [name]:
                values = source.checkpoint.expand(each)
                if each not in output.layers:
                    continue
                searched = nibblas.quantize(values, output.layers[each].format, rounding="search")
                values = output.expand(each) if is_calibrated else searched.dequantize()
                place = source.locate(each)
                weights = model.get_parameter(place.parameter)
                weights = weights.mT if place.transposed else weights
                weights = weights if place.expert is None else weights[place.expert]
                weights[..., place.rows, :] = torch.from_numpy(values)
        errors.append(round_trip.token_error(model(windows, use_cache=False).logits, exact))
    assert errors[0] <= errors[1]


def test_eval_runs_it_as_transformers_does_in_f32(decoder):
    folder, original, expected = decoder
    if not predicts_the_next_token(original):
        with pytest.raises(ValueError, match="predicts the next token"):
            TransformersModel("model", folder, None, "cpu")
        return

    ids = round_trip.TOKENS[0].tolist()
    with TransformersModel("model", folder, None, "cpu").running(len(ids)) as predict:
        assert round_trip.distance(torch.from_numpy(predict(ids)), expected[0]) < 1e-4
