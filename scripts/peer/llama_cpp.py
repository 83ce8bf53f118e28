"""Times llama.cpp's Vulkan build, with its defaults and every layer on the first GPU."""

import json
import math
import re
import subprocess
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any

PROMPT, GENERATE, REPEAT = 512, 128, 5
RAMP_SECONDS = 1.0  # a GPU takes this long to reach its full clock


@dataclass(frozen=True)
class Speeds:
    """Tokens a second, summed over the batch."""

    prefill: float
    decode: float


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, check=False, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} ended with status {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout


def after_ramp(seconds: list[float]) -> list[float]:
    starts = accumulate(seconds, initial=0.0)
    return [length for length, start in zip(seconds, starts, strict=False) if start >= RAMP_SECONDS]


class LlamaCpp:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        found = re.search(r"(Vulkan\d+): (.*) \(\d+ MiB", output_of(self.folder / "llama-bench", "--list-devices"))
        if not found:
            raise SystemExit("llama.cpp finds no GPU; check the Vulkan driver")
        self.device, self.adapter = found.groups()

    def measure(self, gguf: Path, depth: int, batch: int) -> Speeds:
        return self._batched(gguf, batch) if batch > 1 else self._single(gguf, depth)

    def _run(self, program: str, gguf: Path, *options: object) -> list[dict[str, Any]]:
        # With the device named and every layer on it, llama.cpp fails where it would fall back to the CPU.
        output = output_of(self.folder / program, "-m", gguf, "-dev", self.device, "-ngl", 999, *options)
        return [json.loads(line) for line in output.splitlines() if line.startswith("{")]

    def _single(self, gguf: Path, depth: int) -> Speeds:
        def seconds(prompt: int, generate: int, repeat: int) -> list[list[float]]:
            tests = self._run(
                "llama-bench", gguf, "-p", prompt, "-n", generate, "-d", depth, "-r", repeat, "-o", "jsonl"
            )
            return [[nanoseconds / 1e9 for nanoseconds in test["samples_ns"]] for test in tests]

        def speed(prompt: int, generate: int, times: list[float]) -> float:
            while len(after_ramp(times)) < REPEAT:
                [times] = seconds(prompt, generate, REPEAT + math.ceil(1.5 * RAMP_SECONDS / median(times)))
            return (prompt + generate) / median(after_ramp(times))

        prefill, decode = seconds(PROMPT, GENERATE, REPEAT + 4)
        return Speeds(speed(PROMPT, 0, prefill), speed(0, GENERATE, decode))

    def _batched(self, gguf: Path, batch: int) -> Speeds:
        options = [
            "-c",
            batch * (PROMPT + GENERATE + 256),
            "-npp",
            PROMPT,
            "-ntg",
            GENERATE,
            "--output-format",
            "jsonl",
        ]
        runs = self._run("llama-batched-bench", gguf, *options, "-npl", ",".join([str(batch)] * (REPEAT + 2)))[2:]
        return Speeds(median(run["speed_pp"] for run in runs), median(run["speed_tg"] for run in runs))
