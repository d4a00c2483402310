"""Estimates the inner loops of `fast` on CPUs that are not at hand, with llvm-mca.

    python -m bench.estimate X86_BUILD [ARM_BUILD]

It reads the compiled tiers of two CMake build folders. All data is taken to lie in the first-level
cache, and preparing the activations is left out, so these are upper bounds and no measurements.
"""

import argparse
import heapq
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

ITERATIONS = 50
DOT = re.compile(r"(\{vex\}\s+)?(vpdpbusd|sdot|smmla)\s")
FUSED = re.compile(r"vfmadd231ps\s")
MULTIPLY = re.compile(r"(vmulps|fmul)\s")
SUBTRACT = re.compile(r"(vsubps|fsub)\s")
BRANCH = re.compile(r"(j[a-z]+|b|b\.[a-z]+|[ct]bn?z|retq?)(\s|$)")
NO_FALL_THROUGH = re.compile(r"(jmp|b|retq?)(\s|$)")
VECTOR_ON_STACK = re.compile(r"(?=.*(%[xyz]mm|\sq\d))(?=.*(\(%rsp\)|\[sp))")


@dataclass(frozen=True)
class Case:
    cpu: str
    tier: str
    kernel: str
    work: str = "groups of 128"
    turns: int = 8  # of the inner loop, between two passes through the code around it

    @property
    def is_arm(self) -> bool:
        return self.cpu.startswith("neoverse")

    @property
    def product(self) -> re.Pattern[str]:
        return FUSED if "FLOATS" in self.kernel else DOT


AVX512 = "znver4", "icelake-server", "sapphirerapids"
NIBBLES = "plain_NIB_ELEMENT_INT4_FORM_BYTES_"
CASES = [
    *(Case(cpu, "avx512", NIBBLES + "6") for cpu in AVX512),
    *(Case(cpu, "avx512", NIBBLES + "6", "groups of 32", 2) for cpu in AVX512),
    *(Case(cpu, "avx512", NIBBLES + "1", "groups of 32, one row", 2) for cpu in AVX512),
    *(Case(cpu, "avx512", "plain_NIB_ELEMENT_E4M3_FORM_FLOATS_10", "FP8", 4) for cpu in AVX512),
    *(Case(cpu, "avx512", "plain_WIDENED_FORM_FLOATS_7", "FP8, widened", 4) for cpu in AVX512),
    Case("alderlake", "avxvnni", "plain_WIDENED_FORM_BYTES_6"),
    Case("neoverse-n1", "dotprod", "plain_WIDENED_FORM_BYTES_10"),
    Case("neoverse-v1", "dotprod", "plain_WIDENED_FORM_BYTES_10"),
    Case("neoverse-v1", "i8mm", "matrices_WIDENED_FORM_BYTES_12"),
]


@dataclass
class Block:
    instructions: list[str] = field(default_factory=list)  # without the closing branch
    successors: list[int] = field(default_factory=list)  # by address


def run(tool: str, *arguments: str, text: str | None = None) -> str:
    command = [f"{tool}-19", *arguments]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def blocks_of(build: Path, case: Case) -> dict[int, Block]:
    listing = run(
        "llvm-objdump",
        "--no-show-raw-insn",
        f"--disassemble-symbols={case.kernel},{case.kernel}.part.0",
        str(next(build.rglob(f"{case.tier}_matmul.c.o"))),
    )
    lines = [
        (int(address, 16), text)
        for address, text in re.findall(r"^\s+([0-9a-f]+):\s+(.*)$", listing, re.MULTILINE)
    ]
    targets = {
        address: int(target[1], 16)
        for address, text in lines
        if BRANCH.match(text) and (target := re.search(r"0x([0-9a-f]+) <", text))
    }
    block = Block()
    blocks = {lines[0][0]: block}
    for (address, text), (following, _) in zip(lines, [*lines[1:], (-1, "")], strict=True):
        if address in targets:
            block.successors.append(targets[address])
        elif not re.search(r"nop|adrp|%rip", text):
            block.instructions.append(text)
        if BRANCH.match(text) or following in targets.values():
            if not NO_FALL_THROUGH.match(text):
                block.successors.append(following)
            block = blocks[following] = Block()
    return blocks


def way_round(blocks: dict[int, Block], loop: int) -> list[str]:
    """Return the shortest path from a loop's end to its start: that of a weight without zeros."""
    queue: list[tuple[int, int, list[str]]] = [
        (0, start, []) for start in blocks[loop].successors if start != loop
    ]
    seen = set()
    while queue:
        _, address, path = heapq.heappop(queue)
        if address == loop:
            return path
        if address in blocks and address not in seen:
            seen.add(address)
            path = path + blocks[address].instructions
            for successor in blocks[address].successors:
                heapq.heappush(queue, (len(path), successor, path))
    return []


def one_group(blocks: dict[int, Block], case: Case) -> tuple[list[str], list[str]]:
    """Return the loop over a group's units, and what runs between two groups."""
    for address, block in blocks.items():
        if address in block.successors and any(map(case.product.match, block.instructions)):
            between = way_round(blocks, address)
            folded = any(map(SUBTRACT.match, between)) and not any(map(MULTIPLY.match, between))
            if not folded:
                return block.instructions, between
    raise ValueError("the kernel has no such loop")


def llvm_mca(case: Case, instructions: list[str], figure: str) -> float:
    target = "aarch64" if case.is_arm else "x86_64"
    options = [f"-mtriple={target}", f"-mcpu={case.cpu}", f"-iterations={ITERATIONS}"]
    report = run("llvm-mca", *options, text="\n".join(instructions))
    return float(re.findall(rf"{figure}:\s+(\S+)", report)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("x86_build", type=Path)
    parser.add_argument("arm_build", type=Path, nargs="?")
    builds = parser.parse_args()
    print("| CPU model | tier | work | multipliers busy | spills in the inner loop |")
    print("|---|---|---|---|---|")
    for case in CASES:
        build = builds.arm_build if case.is_arm else builds.x86_build
        if not build:
            continue
        unit, between = one_group(blocks_of(build, case), case)
        group = unit * case.turns + between
        products = list(filter(case.product.match, unit * case.turns))
        ideal = llvm_mca(case, products, "Block RThroughput")
        cycles = llvm_mca(case, group, "Total Cycles") / ITERATIONS
        spills = len(list(filter(VECTOR_ON_STACK.match, unit)))
        print(f"| {case.cpu} | `{case.tier}` | {case.work} | {ideal / cycles:.0%} | {spills} |")


if __name__ == "__main__":
    main()
