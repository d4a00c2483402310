#!/bin/sh
# Runs the PyTorch and transformers tests on the oldest packages that pyproject.toml allows.
# Usage: test-floors.sh BIN ENVIRONMENT, where BIN holds uv and python, and ENVIRONMENT is made.
set -eu
bin=$1 environment=$2

install() {
    "$bin/uv" pip install --quiet --python "$environment" --excludes scripts/excluded.txt "$@"
}

echo "Installing the oldest supported packages into $environment"
"$bin/uv" venv --quiet --clear --python "$bin/python" "$environment"
install --resolution lowest-direct --requirements pyproject.toml --extra transformers
install --constraints scripts/pins.txt pytest psutil
# With their dependencies, these would bring the pinned torch and transformers.
install --constraints scripts/pins.txt --no-deps accelerate peft
NIBBLAS_FLOORS=1 "$environment/bin/python" -m pytest tests/torch tests/hf
