"""compressed-tensors checkpoints with `weight_g_idx`, which later releases no longer write."""

from by_llmcompressor import decode, integers, write
from keep import make
from llmcompressor.modifiers.quantization import GPTQModifier

RECIPES = {
    "ct-int4-act-order": {
        "original": "llama",
        "modifier": GPTQModifier,
        "actorder": "group",
        "groups": [integers(4, 32, actorder="group")],
    }
}

if __name__ == "__main__":
    make(write, RECIPES, decode=decode)
