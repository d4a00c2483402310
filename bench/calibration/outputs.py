"""One model's quantized outputs, made and judged. A folder keeps all that the peers gave."""

import hashlib
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from functools import cached_property
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

import nibblas

ROOT = Path(__file__).parents[2]
LLAMA = ROOT / "build/llama"
COMPRESSOR = os.environ.get("LLMCOMPRESSOR_PYTHON", ROOT / ".venv/llmcompressor/bin/python")

SAMPLES, SAMPLE_TOKENS, JUDGED_TOKENS = 32, 512, 4096
UNSEEN = {
    "Python's reference": lambda: "".join(topics.values()),
    "English prose": Path("/usr/share/common-licenses/GPL-3").read_text,
}

# An output's "bytes", "seconds", "cpu_seconds", "threads", and "kl": by text, a mean and its error.
Record = dict[str, Any]
Command = list[str | Path]


class Outputs:
    def __init__(self, model: str, cache: Path) -> None:
        wanted = ["model*.safetensors", "*.json", "*.txt"]
        self.source = Path(snapshot_download(f"HuggingFaceTB/{model}", allow_patterns=wanted))
        self.text = cache.resolve() / f"{model}.txt"
        cache.mkdir(parents=True, exist_ok=True)
        if not self.text.exists():
            self.text.write_text(self._sample())
        self.folder = folder_of(self.text)
        self.folder.mkdir(exist_ok=True)

    def llama_quantize(self, recipe: str) -> Record:
        programs, imatrix = LLAMA / "build/bin", self.folder / "imatrix.gguf"
        threads, out = str(nibblas.threads()), self.folder / f"llama-quantize.{recipe}.gguf"
        options = "--ctx-size", "512", "--parse-special", "--no-ppl", "--threads", threads
        inputs = "--model", self._floats, "--file", self.text
        gathered = self._make(
            imatrix, [programs / "llama-imatrix", *inputs, *options, "-o", imatrix]
        )
        words = "--imatrix", imatrix, self._floats, out, recipe, threads
        self._make(out, [programs / "llama-quantize", *words])
        record = self._judge(out)
        return record | {key: record[key] + gathered[key] for key in ("seconds", "cpu_seconds")}

    def llmcompressor(self, method: str, format: str) -> Record:
        script, out = Path(__file__).with_name("compressor.py"), self.folder / f"{method}.{format}"
        self._make(out, [COMPRESSOR, "-P", script, method, format, self.source, self.text, out])
        return self._judge(out)

    def ours(self, name: str, *options: str | Path) -> Record:
        """Always made anew. A `name` that ends in .gguf starts from the float GGUF."""
        out = self.folder / name
        _record_of(out).unlink(missing_ok=True)
        source = self._floats if out.suffix == ".gguf" else self.source
        self._make(out, [sys.executable, "-m", "nibblas", "quantize", source, "-o", out, *options])
        return self._judge(out)

    @cached_property
    def _tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.source)

    @cached_property
    def _floats(self) -> Path:
        script, out = LLAMA / "src/convert_hf_to_gguf.py", self.folder / "f16.gguf"
        self._make(out, [sys.executable, script, self.source, "--outtype", "f16", "--outfile", out])
        return out

    def _sample(self) -> str:
        """What the model writes after random words, at temperature 1."""
        model = transformers.AutoModelForCausalLM.from_pretrained(self.source, dtype=torch.float32)
        torch.manual_seed(0)
        starts = torch.randint(1000, 20000, (SAMPLES, 1))
        lengths = {"min_length": SAMPLE_TOKENS, "max_length": SAMPLE_TOKENS}
        ids = model.generate(starts, do_sample=True, temperature=1.0, top_k=0, top_p=1.0, **lengths)
        return "\n\n".join(self._tokenizer.batch_decode(ids))

    def _make(self, out: Path, command: Command) -> Record:
        """Run and time a whole process, unless an earlier run finished `out`."""
        record, log = _record_of(out), out.with_name(f"{out.name}.log")
        if not record.exists():
            shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
            threads = nibblas.threads()
            variables = {"OMP_NUM_THREADS": str(threads), "OMP_WAIT_POLICY": "passive"}
            start, cpu_start = time.perf_counter(), _cpu_seconds()
            with log.open("w") as file:
                done = subprocess.run(command, env=os.environ | variables, stdout=file, stderr=file)
            if done.returncode:
                raise SystemExit(f"{log.read_text()[-2000:]}\n{out.name} failed: see {log}")
            times = {
                "seconds": time.perf_counter() - start,
                "cpu_seconds": _cpu_seconds() - cpu_start,
            }
            record.write_text(json.dumps(times | {"threads": threads}))
        return dict(json.loads(record.read_text()))

    def _judge(self, out: Path) -> Record:
        """A GGUF file is held to the float GGUF, so that both run in llama.cpp."""
        record: Record = json.loads(_record_of(out).read_text())
        if "kl" not in record:
            record["kl"] = {}
            for name in UNSEEN:
                (score,) = nibblas.evaluate(
                    out,
                    against=self._floats if out.suffix == ".gguf" else self.source,
                    text=self._unseen(name),
                    tokens=JUDGED_TOKENS,
                    loader="transformers",
                    cache=self.folder,
                ).scores
                record["bytes"], record["kl"][name] = score.nbytes, list(score.kl)
            _record_of(out).write_text(json.dumps(record))
        return record

    def _unseen(self, name: str) -> Path:
        path = self.folder / f"{name.split()[-1]}.txt"
        if not path.exists():
            ids = self._tokenizer.encode(UNSEEN[name]()[: 16 * JUDGED_TOKENS], verbose=False)
            path.write_text(self._tokenizer.decode(ids[:JUDGED_TOKENS]))
        return path


def folder_of(text: Path) -> Path:
    """Another text gets other outputs."""
    return text.with_name(f"{text.stem}-{hashlib.sha256(text.read_bytes()).hexdigest()[:8]}")


def _record_of(out: Path) -> Path:
    return out.with_name(f"{out.name}.json")


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
