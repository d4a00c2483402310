"""The manual's Python examples and commands run, in the order of their page."""

import os
import shlex
import subprocess

import pytest
import tokenizers
import transformers
from pages import PAGES, examples, pages_with

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_tokenizer(folder):
    words = range(transformers.AutoConfig.from_pretrained(folder).vocab_size)
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in words}, "w3"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{{ messages[-1]['content'] }}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template
    )
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize("page", pages_with("python"))
def test_the_python_examples_run(page, workplace):
    add_tokenizer(workplace / CHAT_MODEL)
    given = {"model": workplace / CHAT_MODEL, "output": workplace / "quantized"}
    exec("\n".join(examples(page, "python")), given)


def commands(page):
    lines = "".join(examples(page, "sh")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("nibblas ")]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_the_commands_run(page, workplace):
    earlier = commands("quantizing")[:1] if page == "cli" else []  # makes what it inspects
    for arguments in earlier + commands(page):
        brief = ["--rows", "1"] if arguments[0] == "bench" else []
        brief += ["--shape", "512x512"] if "--shape" in arguments else []
        subprocess.run([os.environ["NIBBLAS_COMMAND"], *arguments, *brief], check=True)
