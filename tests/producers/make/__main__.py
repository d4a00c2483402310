"""Has real producers write the checkpoints in tests/producers/fixtures."""

import argparse

from environments import PACKAGES, run

parser = argparse.ArgumentParser(prog="python3 tests/producers/make", description=__doc__)
parser.add_argument("producer", nargs="?", choices=PACKAGES, help="default: all")
parser.add_argument("fixtures", nargs="*", help="default: all of that producer's")
arguments = parser.parse_args()

run("transformers", "originals.py")
for producer in [arguments.producer] if arguments.producer else PACKAGES:
    print(f"Running {producer}", flush=True)
    run(producer, f"by_{producer}.py", *arguments.fixtures)
