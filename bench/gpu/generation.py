"""Tokens a second through transformers' `generate`, eager and compiled, beside bf16."""

import argparse
import copy
import statistics
import time
from typing import Any

import torch
import transformers

import nibblas.hf

# Against bf16. Compiling takes a static cache, and captures each step in a CUDA graph.
TARGETS = {"eager": 1.0, "compiled": 1.5}

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 64, 64, 5
TOLERANCE = 0.1  # of the logits, against bf16 on the same values


def _llama(blocks: int, heads: int, device: str) -> Any:
    """With 32 heads, it has the shapes of Llama-3.1-8B, whose vocabulary is cut with its depth."""
    config = transformers.LlamaConfig(
        vocab_size=128256 * blocks // 32,
        hidden_size=128 * heads,
        intermediate_size=448 * heads,
        num_hidden_layers=blocks,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _rate(model: Any, prompt: torch.Tensor, options: dict[str, Any]) -> float:
    def seconds(count: int) -> float:
        start = time.perf_counter()
        model.generate(prompt, max_new_tokens=count, eos_token_id=None, **options).tolist()
        return time.perf_counter() - start

    seconds(NEW_TOKENS + 1)  # compiles, and sizes the cache
    return NEW_TOKENS / statistics.median(
        seconds(NEW_TOKENS + 1) - seconds(1) for _ in range(ROUNDS)
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu.generation", description=__doc__)
    parser.add_argument("--format", default="int4-g128")
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--heads", type=int, default=32, help="of 128; they set every width")
    parser.add_argument("--device", default="cuda", help="cpu only rehearses, and compiles nothing")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    model = _llama(arguments.blocks, arguments.heads, arguments.device)
    ours = nibblas.hf.quantize(model, arguments.format)
    theirs = copy.deepcopy(ours).dequantize()
    prompt = torch.arange(PROMPT_TOKENS, device=arguments.device)[None]
    with torch.no_grad():
        found, expected = (each(prompt).logits.float() for each in (ours, theirs))
    if not (error := float((found - expected).norm() / expected.norm())) < TOLERANCE:
        raise SystemExit(f"the logits are off by {error:.2g}")

    print(f"Tokens a second from {arguments.blocks} Llama blocks in {arguments.format}")
    whole = transformers.CompileConfig(fullgraph=True)
    ways = {"eager": {}, "compiled": {"cache_implementation": "static", "compile_config": whole}}
    for way, options in ways.items():
        rate, yardstick = (_rate(each, prompt, options) for each in (ours, theirs))
        verdict = "met" if rate >= TARGETS[way] * yardstick else "MISSED"
        print(
            f"{way:9} nibblas {rate:.0f}, bf16 {yardstick:.0f}: {rate / yardstick:.2f}x "
            f"({verdict} {TARGETS[way]:g}x)",
            flush=True,
        )


if __name__ == "__main__":
    main()
