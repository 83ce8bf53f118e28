#!/usr/bin/env python3
"""Times warpweft beside llama.cpp on random weights, and prints the table of docs/performance.md."""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import random_gguf
from llama_cpp import BATCH_REPEAT, REPEAT, LlamaCpp, Speeds, output_of

MODELS = Path(__file__).resolve().parents[2] / "models"
GGUF_TYPES = {"q4": "q4_0", "none": "bf16"}


@dataclass(frozen=True)
class Model:
    config: str
    quant: str = "q4"
    layers: int | None = None

    def write_gguf(self, folder: Path) -> Path:
        file = folder / f"{self.config}-{self.quant}.gguf"
        config = json.loads((MODELS / f"{self.config}.json").read_text())
        random_gguf.write(file, GGUF_TYPES[self.quant], *random_gguf.describe(config, self.layers))
        return file


@dataclass(frozen=True)
class Case:
    name: str
    model: Model
    depth: int = 0
    batch: int = 1
    portable: bool = False
    # What llama.cpp runs in place of a model that it does not know.
    stand_in: Model | None = None

    def options(self) -> list[object]:
        options = ["--config", MODELS / f"{self.model.config}.json", "--quant", self.model.quant]
        layers = ["--layers", self.model.layers] if self.model.layers else []
        sizes = ["--depth", self.depth, "--batch", self.batch, "--repeat", BATCH_REPEAT if self.batch > 1 else REPEAT]
        return [*options, *layers, *sizes, *["--portable"] * self.portable]


LLAMA, NEMOTRON, SARVAM = Model("llama-3.1-8b"), Model("nemotron-3-nano-30b-a3b"), Model("sarvam-30b")
CASES = [
    Case("Llama-3.1-8B", LLAMA),
    Case("Llama-3.1-8B, bf16", replace(LLAMA, quant="none")),
    Case("Llama-3.1-8B, depth 16K", LLAMA, depth=16384),
    Case("Llama-3.1-8B, batch 16", LLAMA, batch=16),
    Case("Llama-3.1-8B, portable", LLAMA, portable=True),
    Case("Llama-3.2-1B", Model("llama-3.2-1b")),
    Case("Nemotron-3-Nano-4B", Model("nemotron-3-nano-4b")),
    Case("Nemotron-3-Nano-30B-A3B", NEMOTRON),
    Case("Nemotron-3-Nano-30B-A3B, batch 16", NEMOTRON, batch=16),
    Case("sarvam-30b", SARVAM),
    Case("ZAYA1-8B, beside sarvam-30b", Model("zaya1-8b"), stand_in=SARVAM),
    Case("GLM-5, 6 layers, depth 32K", Model("glm-5", layers=6), depth=32768),
]
HEADING = """\
| case | decode | llama.cpp | ratio | of bandwidth | prefill | llama.cpp | ratio |
|---|--:|--:|--:|--:|--:|--:|--:|"""


def compared(ours: float, peer: float) -> str:
    return f"{ours:,.0f} | {peer:,.0f} | {ours / peer:.2f}"


def print_table(bench: Path, llama_cpp: LlamaCpp, cases: list[Case], folder: Path) -> None:
    models = list({case.stand_in or case.model for case in cases})
    with ThreadPoolExecutor() as pool:
        files = dict(zip(models, pool.map(lambda model: model.write_gguf(folder), models), strict=True))

    @cache
    def peer_speeds(model: Model, depth: int, batch: int) -> Speeds:
        return llama_cpp.measure(files[model], depth, batch)

    print(f"{llama_cpp.adapter}\n\n{HEADING}", flush=True)
    for case in cases:
        peer = peer_speeds(case.stand_in or case.model, case.depth, case.batch)
        ours = json.loads(output_of(bench.resolve(), *case.options(), "--json"))
        share = ours["decode_tps"] * ours["bytes_per_token"] / ours["copy_bytes_per_s"]
        decode, prefill = compared(ours["decode_tps"], peer.decode), compared(ours["prefill_tps"], peer.prefill)
        print(f"| {case.name} | {decode} | {share:.0%} | {prefill} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", type=Path, help="the warpweft-bench program")
    parser.add_argument("peer", type=Path, help="the folder that setup.sh made")
    parser.add_argument("only", nargs="*", help="run only the cases whose names start with one of these")
    parser.add_argument("--scratch", default="/dev/shm", help="room for 80 GB of GGUF files (default: %(default)s)")
    args = parser.parse_args()
    cases = [case for case in CASES if case.name.startswith(tuple(args.only or [""]))]
    if not cases:
        parser.error(f"no such case; there are: {'; '.join(case.name for case in CASES)}")
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        print_table(args.bench, LlamaCpp(args.peer), cases, Path(folder))


if __name__ == "__main__":
    main()
