"""Run measure.c and the peers, and print the comparisons."""

import argparse
import json
import subprocess
import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from bench.gpu.report import PEERS, Timing, comparisons, sweep

PEER_SECONDS = 90  # Humming compiles its kernels on first use


def run_peers(ours: list[Timing]) -> list[Timing]:
    """Whatever they time before one fails or their time is up."""
    names = [name for name in PEERS if find_spec(name)]
    for name in sorted({*PEERS} - {*names}):
        print(f"{name} is not installed")
    if "torch" not in names:
        return []
    command = ["timeout", str(PEER_SECONDS), sys.executable, "-m", "bench.gpu.peers", *names]
    cases = json.dumps([asdict(timing) for timing in ours])
    run = subprocess.run(command, input=cases, stdout=subprocess.PIPE, text=True)
    if run.returncode:
        print(f"The peers did not finish: their exit status is {run.returncode}")
    return [Timing(**json.loads(line)) for line in run.stdout.splitlines() if line[:2] == '{"']


def earlier_peers(path: Path, machine: str) -> list[Timing]:
    earlier = json.loads(path.read_text())
    if earlier["machine"] != machine:
        print(f"Leaving out the peers, since {path} is of another card: {earlier['machine']}")
        return []
    return [Timing(**record) for record in earlier["timings"] if record["engine"] in PEERS]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("measure", type=Path, help="the program that measure.c is built into")
    parser.add_argument(
        "cases",
        nargs="*",
        help="parts (streams, dense, formats, experts, moe, sweep), formats, shapes such as "
        "4096x14336, counts of rows, and a family of kernels (sm80 or sm90); the default is every "
        "part but the sweep",
    )
    parser.add_argument("--json", type=Path, help="where to write every timing")
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument("--no-peers", action="store_true", help="leave out Humming and PyTorch")
    peers.add_argument("--peers-from", type=Path, help="take their times from an earlier --json")
    arguments = parser.parse_intermixed_args()

    command = [arguments.measure.absolute(), *arguments.cases]
    run = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    failure = f"{arguments.measure} failed with exit status {run.returncode}"
    records = [json.loads(line) for line in run.stdout.splitlines()]
    if len(records) < 2:
        sys.exit(failure)
    setting, timings = records[0], [Timing(**record) for record in records[1:]]
    if arguments.peers_from:
        timings += earlier_peers(arguments.peers_from, setting["machine"])
    elif not (arguments.no_peers or setting["emulated"] or run.returncode):
        timings += run_peers(timings)

    if arguments.json:
        everything = {**setting, "timings": [asdict(timing) for timing in timings]}
        arguments.json.write_text(json.dumps(everything, indent=1) + "\n")
    caveat = ": a rehearsal, whose times say nothing of a GPU" if setting["emulated"] else ""
    print(f"On {setting['machine']}{caveat}")
    print("\n\n".join(filter(None, [comparisons(timings), sweep(timings)])))
    if run.returncode:
        sys.exit(failure)


if __name__ == "__main__":
    main()
