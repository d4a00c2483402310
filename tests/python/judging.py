"""A tiny model that reads bytes, and its distance from another in plain PyTorch."""

from pydoc_data.topics import topics

import tokenizers
import torch
import transformers

WORDS = ["<s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "th"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
TEXT, WINDOW = topics["objects"][:300], 48


def save_tokenizer(folder, words=WORDS):
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: i for i, word in enumerate(words)}, [("t", "h")])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $0", None, [("<s>", 0)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def save_model(folder, kind="llama", **changes):
    settings = {"vocab_size": len(WORDS), "hidden_size": 64, "intermediate_size": 64}
    settings |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    settings |= {"max_position_embeddings": WINDOW, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings | changes)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return torch.nn.Module.float(model)


@torch.no_grad()
def figures(model, original, folder):
    """For each token of TEXT: the divergence, the agreement, and both losses."""
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)[1:]
    rows = []
    for part in torch.tensor(ids).split(WINDOW - 1):
        window = torch.cat([torch.tensor([0]), part])[None]
        q, p = (m(window).logits[0, :-1].double().log_softmax(-1) for m in (model, original))
        losses = [-logs[range(len(part)), part] for logs in (q, p)]
        rows.append([(p.exp() * (p - q)).sum(-1), q.argmax(-1) == p.argmax(-1), *losses])
    return [torch.cat(column).double().numpy() for column in zip(*rows, strict=True)]
