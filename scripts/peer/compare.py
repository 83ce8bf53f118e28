#!/usr/bin/env python3
"""Times llama.cpp's Vulkan and CUDA builds, and warpweft beside them, on random weights of released shapes.

A case is CONFIG.json:QUANT, then any of ,layers=N ,prompt=512 ,generate=128 ,depth=0 ,batch=1 ,matrices=0.
With q4, q8 or none each engine has its own format of that size. With q4_k_m, q4_0 or q8_0 all load the same GGUF file.
With matrices=0 neither engine may use cooperative matrices, as on a GPU that has none, and CUDA is left out.
Speeds are median tokens a second, summed over the batch.
"""

import argparse
import json
import lzma
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import random_gguf

SAME_FILE = ["q4_k_m", "q4_0", "q8_0"]
KINDS = {"q4": "q4_0", "q8": "q8_0", "none": "bf16"} | {recipe: recipe for recipe in SAME_FILE}
DEFAULTS = {"layers": None, "prompt": 512, "generate": 128, "depth": 0, "batch": 1, "matrices": 1}
SPEEDS = ["prefill_tps", "decode_tps"]
ENGINES = ["ours", "vulkan", "cuda"]
RECURRENT = ["nemotron_h", "qwen3_5", "qwen3_5_moe"]
WARM_UP_PROMPT = 4096  # a GPU takes about a second of work to reach its full clock
NO_MATRICES = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}
SOFTWARE = re.compile("llvmpipe|lavapipe|swiftshader", re.IGNORECASE)

# A case has the keys of DEFAULTS, and `name`, `config`, `family` and `quant`.
Case = dict[str, Any]
# A result has the keys of SPEEDS, or `error`. It is empty where an engine cannot run a case.
Result = dict[str, Any]


class Failure(Exception):
    """A program failed, or did not run on a GPU."""


def parse_case(text: str) -> Case:
    path, _, rest = text.rpartition(":")
    quant, *options = rest.split(",")
    if not path or quant not in KINDS:
        raise argparse.ArgumentTypeError(f"{text}: expected CONFIG.json:QUANT, with one of {', '.join(KINDS)}")
    try:
        family = json.loads(Path(path).read_text()).get("model_type")
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{path}: {error}") from error
    case: Case = {"name": f"{Path(path).stem}:{rest}", "config": path, "family": family, "quant": quant} | DEFAULTS
    for option in options:
        key, _, number = option.partition("=")
        if key not in DEFAULTS or not number.isdecimal():
            raise argparse.ArgumentTypeError(f"{option}: expected one of {', '.join(DEFAULTS)} with a number")
        case[key] = int(number)
    return case


def run(*command: object, env: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(
        words, check=False, capture_output=True, text=True, errors="replace", env=os.environ | (env or {})
    )
    if done.returncode:
        tail = "\n".join(done.stderr.splitlines()[-15:])
        raise Failure(f"{Path(words[0]).name} ended with status {done.returncode}:\n{tail}")
    return done.stdout


class Peer:
    """One build of llama.cpp, in a folder of its own so that it loads no other back end."""

    def __init__(self, kit: Path, folder: str, backend: str) -> None:
        self.folder = Path(folder, backend)
        run(sys.executable, "-m", "tarfile", "--filter", "data", "--extract", kit / "peer.tar.xz", self.folder)
        if backend == "CUDA":
            (self.folder / "libggml-vulkan.so").unlink()
            packed = b"".join(piece.read_bytes() for piece in sorted(kit.glob("cuda.xz.*")))
            (self.folder / "libggml-cuda.so").write_bytes(lzma.decompress(packed))
            (self.folder / "libggml-base.so.0").symlink_to("libggml-base.so")
        self.env = {"LD_LIBRARY_PATH": f"{self.folder}:/usr/local/cuda/lib64:{os.environ.get('LD_LIBRARY_PATH', '')}"}
        devices = run(self.folder / "llama-bench", "--list-devices", env=self.env)
        found = re.search(rf"({backend}\d+): (.*) \(\d+ MiB", devices)
        if not found or SOFTWARE.search(found[2]):
            raise Failure(f"llama.cpp's {backend} build finds no GPU")
        self.device, self.gpu_name = found.groups()

    def bench(self, program: str, gguf: Path, case: Case, *options: object) -> list[dict[str, Any]]:
        # With the device named and every layer on it, llama.cpp fails where it would fall back to the CPU.
        env = self.env | ({} if case["matrices"] else NO_MATRICES)
        output = run(self.folder / program, "-m", gguf, "-dev", self.device, "-ngl", 999, *options, env=env)
        return [json.loads(line) for line in output.splitlines() if line.startswith("{")]

    def single(self, gguf: Path, case: Case) -> Result:
        prompts = case["prompt"] if case["depth"] else f"{WARM_UP_PROMPT},{case['prompt']}"
        options = ["-p", prompts, "-n", case["generate"], "-d", case["depth"], "-r", 5, "-o", "jsonl"]
        tests = self.bench("llama-bench", gguf, case, *options)[-2:]
        return {key: median(test["samples_ts"]) for key, test in zip(SPEEDS, tests, strict=True)}

    def batched(self, gguf: Path, case: Case) -> Result:
        # llama-batched-bench has no depth, so depth joins the prompt, and its prefill is then not the one asked for.
        batch, depth, prompt = case["batch"], case["depth"], case["depth"] + case["prompt"]
        options = ["-c", batch * (prompt + case["generate"] + 256), "-npp", prompt, "-ntg", case["generate"]]
        if depth and case["family"] not in RECURRENT:
            options.append("-pps")  # fill one sequence and copy it; that fails with recurrent state
        repeats = ",".join([str(batch)] * (4 if batch <= 16 else 2))
        _, *runs = self.bench("llama-batched-bench", gguf, case, *options, "-npl", repeats, "--output-format", "jsonl")
        prefill, decode = (median(r[key] for r in runs) for key in ("speed_pp", "speed_tg"))
        return {"prefill_tps": None if depth else prefill, "decode_tps": decode}

    def measure(self, gguf: Future[Path] | None, case: Case) -> Result:
        if not gguf or (self.device.startswith("CUDA") and not case["matrices"]):
            return {}
        return {"gpu": self.gpu_name} | (self.batched if case["batch"] > 1 else self.single)(gguf.result(), case)


def measure_ours(args: argparse.Namespace, gguf: Future[Path] | None, case: Case) -> Result:
    keys = ["prompt", "generate", "depth", "batch"]
    options: list[object] = []
    if case["quant"] not in SAME_FILE:
        keys += ["config", "quant", "layers"]
    elif gguf:
        options += ["--model", gguf.result()]
    else:
        return {}
    options += [word for key in keys if case[key] is not None for word in (f"--{key}", case[key])]
    options += [] if case["matrices"] else ["--without", "matrices"]
    repeats = 5 if case["batch"] == 1 else 2
    result: Result = json.loads(run(args.ours.resolve(), *options, "--repeat", repeats, "--json"))
    if SOFTWARE.search(str(result.get("adapter"))):
        raise Failure(f"ran on no GPU, but on {result['adapter']}")
    return result


def write_gguf(folder: str, config: str, quant: str, layers: int | None) -> Path:
    file = Path(folder, f"{Path(config).stem}-{quant}-{layers}.gguf")
    random_gguf.write(file, KINDS[quant], *random_gguf.describe(json.loads(Path(config).read_text()), layers))
    return file


def attempt(name: str, measure: Callable[[], Result]) -> Result:
    """An engine that fails leaves an error in its place, so that the rest of a long run is not lost."""
    try:
        return measure()
    except (Failure, OSError, ValueError) as error:
        print(f"FAILED {name}: {error}", file=sys.stderr)
        return {"error": str(error)}


def cell(result: Result, key: str) -> str:
    if "error" in result:
        return "FAILED"
    return f"{result[key]:.0f}" if result.get(key) else "-"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", type=parse_case, metavar="CASE")
    parser.add_argument("--kit", type=Path, required=True, help="the folder that setup.sh made")
    parser.add_argument("--ours", type=Path, metavar="PATH", help="warpweft-bench; without it, only the peers run")
    parser.add_argument("--peers", nargs="*", choices=ENGINES[1:], help="default: those that the kit holds")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the rows, after each one")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwind, so that the GGUF files are deleted
    wanted = args.peers if args.peers is not None else ["vulkan", *["cuda"] * any(args.kit.glob("cuda.xz.*"))]

    def show(name: str, columns: list[str]) -> None:
        print(name.ljust(max(len(case["name"]) for case in args.cases)), *(f"{c:>13}" for c in columns), flush=True)

    def model_of(case: Case) -> tuple[str, str, int | None]:
        return case["config"], case["quant"], case["layers"]

    rows = []
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as weights:
        peers = {name: Peer(args.kit, folder, {"vulkan": "Vulkan", "cuda": "CUDA"}[name]) for name in wanted}
        in_gguf = [case for case in args.cases if peers or case["quant"] in SAME_FILE]
        models = {model_of(case) for case in in_gguf if case["family"] in random_gguf.FAMILIES}
        with ThreadPoolExecutor() as pool:
            ggufs = {model: pool.submit(write_gguf, weights, *model) for model in models}
        show("case", [f"{key[:-4]}: ours" if engine == "ours" else engine for key in SPEEDS for engine in ENGINES])
        for case in args.cases:
            row = case | {engine: {} for engine in ENGINES}
            for name, peer in peers.items():
                row[name] = attempt(f"{case['name']}, {name}", partial(peer.measure, ggufs.get(model_of(case)), case))
            if args.ours:
                row["ours"] = attempt(
                    f"{case['name']}, ours", partial(measure_ours, args, ggufs.get(model_of(case)), case)
                )
            rows.append(row)
            show(case["name"], [cell(row[engine], key) for key in SPEEDS for engine in ENGINES])
            if args.json:
                args.json.write_text(json.dumps({"rows": rows}, indent=1) + "\n")
    return int(any("error" in row[engine] for row in rows for engine in ENGINES))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Failure, OSError) as error:
        sys.exit(f"FAILED: {error}")
