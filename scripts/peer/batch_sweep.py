#!/usr/bin/env python3
"""Times decoding at many batch sizes, in warpweft and in llama.cpp's builds, and prints CSV for batch_chart.py.

Each engine loads the model once. Every sequence has a prompt of 256 tokens and generates 64. Speeds are tokens a
second, summed over the batch.
"""

import argparse
import csv
import json
import sys
import tempfile
from pathlib import Path

import compare

PROMPT = 256
GENERATE = 64
BATCHES = "1,2,4,8,9,16,17,24,32,33,48,64,65,96,128,129,256"


def time_ours(program: Path, case: compare.Case, batches: str) -> dict[int, float]:
    model = ["--config", case["config"], "--quant", case["quant"]]
    work = ["--prompt", 0, "--depth", PROMPT, "--generate", GENERATE, "--batch", batches, "--repeat", 2]
    lines = compare.run(program.resolve(), *model, *work, "--json").splitlines()
    return {result["batch"]: result["decode_tps"] for result in map(json.loads, lines)}


def time_peer(peer: compare.Peer, gguf: Path, case: compare.Case, batches: str) -> dict[int, float]:
    largest = max(map(int, batches.split(",")))
    options: list[object] = ["-c", largest * (PROMPT + GENERATE + 256), "-npp", PROMPT, "-ntg", GENERATE]
    # Each size runs twice, and the second timing replaces the first, in which the peer compiles its shaders.
    options += ["-npl", f"{batches},{batches}", "--output-format", "jsonl"]
    runs = peer.bench("llama-batched-bench", gguf, case, *options)
    return {run["pl"]: run["speed_tg"] for run in runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", type=compare.parse_case, metavar="CONFIG.json:{q4|q8|none}")
    parser.add_argument("--kit", type=Path, required=True, help="the folder that setup.sh and build_cuda.sh made")
    parser.add_argument("--ours", type=Path, required=True, metavar="PATH", help="warpweft-bench")
    parser.add_argument("--batches", default=BATCHES, metavar="N,…", help="default: %(default)s")
    args = parser.parse_args()

    speeds = {"warpweft": time_ours(args.ours, args.case, args.batches)}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as weights:
        gguf = compare.write_gguf(weights, args.case["config"], args.case["quant"], None)
        for backend in ["CUDA", "Vulkan"]:
            peer = compare.Peer(args.kit, folder, backend)
            speeds[f"llama.cpp {backend}"] = time_peer(peer, gguf, args.case, args.batches)
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["batch", *speeds])
    for batch in speeds["warpweft"]:
        table.writerow([batch, *(round(column[batch]) for column in speeds.values())])


if __name__ == "__main__":
    try:
        main()
    except (compare.Failure, OSError) as error:
        sys.exit(f"FAILED: {error}")
