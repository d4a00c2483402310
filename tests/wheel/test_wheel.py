"""A wheel that pip builds from a git URL works in a bare environment, away from the checkout."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

CHECKOUT = Path(__file__).parents[2]
LLAMA = CHECKOUT / "build/llama"
BACK_END = "libggml-nibblas.so"
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
QUICKEST = "-O0 -Dalways_inline=unused"  # inlining and unrolling the kernels takes minutes


def run(*command, cwd, succeeds=True, **variables):
    done = subprocess.run(
        command, cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, text=True, check=False
    )
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout if succeeds else done.stdout + done.stderr


def build(source, folder, *defines, **options):
    settings = [f"-Ccmake.define.{define}" for define in ("NIBBLAS_CUDA=OFF", *defines)]
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"
    return run(
        sys.executable, "-m", "pip", "wheel", *offline, *settings, source, cwd=folder, **options
    )


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed, less what a build does not read."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "-co", "--exclude-standard", ":!tests", cwd=CHECKOUT)
    for name in listed.split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for step in ["init"], ["add", "."], ["commit", "--message=Copy"]:
        run(*git, *step, cwd=folder, GIT_CONFIG_GLOBAL=os.devnull)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    # Left to itself, as in the long runs, the build fetches llama.cpp's source.
    source = "" if os.environ.get("NIBBLAS_STRESS") else LLAMA / "src"
    defines = f"CMAKE_C_FLAGS_RELEASE={QUICKEST}", f"NIBBLAS_LLAMA_CPP={source}"
    build(f"git+{repository.as_uri()}", folder, *defines)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """A virtual environment that holds the wheel, NumPy and ml_dtypes, and not torch."""
    root = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", "--without-pip", root, cwd=root)
    (packages,) = root.glob("lib/*/site-packages")
    for module in np, ml_dtypes:
        for path in Path(module.__file__).parents[1].glob(f"{module.__name__}*"):
            (packages / path.name).symlink_to(path)
    pip = sys.executable, "-m", "pip", "--python", root / "bin/python"
    run(*pip, "install", "--no-index", wheel, cwd=root)
    return root


def test_the_wheel_is_abi3_typed_and_holds_the_kernels_once(wheel):
    assert "-cp311-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    assert {"nibblas/py.typed", "nibblas/_core.pyi", "nibblas/nn/__init__.py"} <= files.keys()
    binaries = {name: len(data) for name, data in files.items() if data.startswith(b"\x7fELF")}
    kernels = binaries.pop("nibblas/libnibblas_python.so")
    assert binaries.keys() == {f"nibblas/{name}" for name in ("_core.abi3.so", "nibblas", BACK_END)}
    assert sum(binaries.values()) < kernels / 2
    metadata = next(data for name, data in files.items() if name.endswith("/METADATA"))
    assert re.findall(rb"Provides-Extra: (\w+)", metadata) == [b"torch", b"transformers"]


def test_it_needs_only_the_c_library_and_openmp_from_the_system(installed):
    (package,) = installed.glob("lib/*/site-packages/nibblas")
    sections = run("readelf", "--dynamic", "nibblas", *package.glob("*.so"), cwd=package)
    needed = set(re.findall(r"NEEDED.*\[lib(\w+)", sections))
    assert needed - {"dl", "pthread", "gomp", "omp", "ggml"} == {"c", "m", "nibblas_python"}
    assert set(re.findall(r"R(?:UN)?PATH.*\[(.*)\]", sections)) == {"$ORIGIN"}


def test_the_command_quantizes_a_model_and_python_multiplies_by_it(installed, tmp_path):
    name = "model.layers.0.mlp.down_proj"
    weight = np.random.default_rng(0).standard_normal((128, 256), np.float32)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps({"model_type": "llama"}))
    save_file({f"{name}.weight": weight}, tmp_path / "model/model.safetensors")
    run(
        installed / "bin/nibblas",
        "quantize",
        "model",
        "-o",
        "out",
        "--format",
        "int8-g32",
        cwd=tmp_path,
    )
    program = f"""
import nibblas, numpy as np
weight = nibblas.open_checkpoint("out").pack("{name}")
np.save("y", nibblas.matmul(np.eye(256, dtype=np.float32), weight))
print(weight.format, nibblas.__file__)
"""
    printed = run(installed / "bin/python", "-c", program, cwd=tmp_path)
    assert printed.startswith(f"int8-g32 {installed}")
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), weight.T, atol=0.05)


def test_llama_cpp_python_hands_it_products(installed, tmp_path):
    """Its installed libraries are copies under each of their names, and not links."""
    built = Path(os.environ.get("LLAMA_CPP_LIB_PATH", LLAMA / "quick/bin"))
    shutil.copytree(LLAMA / "python/llama_cpp", tmp_path / "llama_cpp")
    (tmp_path / "llama_cpp/lib").mkdir()
    for path in *built.glob("libggml*"), *built.glob("libllama.so*"):
        shutil.copy(path, tmp_path / "llama_cpp/lib")
    for name in "diskcache", "jinja2", "markupsafe", "typing_extensions":
        origin = Path(importlib.util.find_spec(name).origin)
        origin = origin.parent if origin.stem == "__init__" else origin
        (tmp_path / origin.name).symlink_to(origin)
    writing = (
        "import sys; from bench.llama.files import *; "
        "write(Path(sys.argv[1]), llama(1, 64, 256, 256, (4, 2, 64)), q4_k_m)"
    )
    paths = {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
        "LLAMA_CPP_LIB_PATH": str(tmp_path / "llama_cpp/lib"),
    }
    run(sys.executable, "-c", writing, tmp_path / "model.gguf", cwd=CHECKOUT, **paths)
    program = """
import llama_cpp, llama_cpp._ggml, nibblas
nibblas.llama_cpp.enable()
nibblas.llama_cpp.enable()
llama_cpp.Llama("model.gguf", verbose=False).eval([1, 2, 3])
print(nibblas.llama_cpp.usage()["dense layer"].calls, nibblas.__file__)
"""
    del paths["PYTHONPATH"]
    printed = run(installed / "bin/python", "-c", program, cwd=tmp_path, **paths)
    assert printed.startswith(f"1 {installed}")


def test_another_libnibblas_in_the_process_is_never_called(installed, tmp_path):
    headers = "".join(path.read_text() for path in CHECKOUT.glob("include/nibblas/*.h"))
    names = set(re.findall(r"\b(nib_\w+)\(", headers))
    (tmp_path / "other.c").write_text("".join(f"void {n}() {{ __builtin_trap(); }}" for n in names))
    run("cc", "-shared", "other.c", "-o", "other.so", cwd=tmp_path)
    program = (
        "import nibblas, numpy as np; nibblas.pack(nibblas.quantize(np.eye(4, dtype='f'), 'f16'))"
    )
    for arguments in ("-c", program), ("-m", "nibblas", "--version"):
        run(installed / "bin/python", *arguments, cwd=tmp_path, LD_PRELOAD="./other.so")


def test_the_module_is_the_command_too(installed):
    command = installed / "bin/python", "-m", "nibblas"
    assert run(*command, "--version", cwd=installed).startswith("nibblas 0.")
    assert 'unknown command "nothing"' in run(*command, "nothing", cwd=installed, succeeds=False)


@pytest.mark.parametrize(
    ("package", "remedy"),
    [
        ("OpenMP", "libomp-dev"),
        ("json-c", "libjson-c-dev"),
        ("PCRE2", "libpcre2-dev"),
        ("Python", "python3-dev"),
    ],
)
def test_a_missing_library_is_named(repository, tmp_path, package, remedy):
    hidden = f"CMAKE_DISABLE_FIND_PACKAGE_{package}=ON"
    output = build(repository, tmp_path, hidden, succeeds=False)
    assert re.search(f"nibblas needs .*{package}.*\n.*apt install .*{remedy}", output)


def test_a_missing_compiler_is_named(repository, tmp_path):
    for tool in "cmake", "ninja", "uname":
        (tmp_path / tool).symlink_to(shutil.which(tool))
    output = build(repository, tmp_path, succeeds=False, PATH=str(tmp_path), CC="")
    assert re.search("nibblas needs a C compiler.*\n.*apt install build-essential", output)
