"""Times llama.cpp's Vulkan build, with its defaults and every layer on the first GPU."""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

PROMPT, GENERATE, REPEAT, BATCH_REPEAT = 512, 128, 5, 3
WARM_UP_PROMPT = 4096  # a GPU takes about a second of work to reach its full clock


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
        # Filling the cache to a depth warms up too.
        prompts = PROMPT if depth else f"{WARM_UP_PROMPT},{PROMPT}"
        options = ["-p", prompts, "-n", GENERATE, "-d", depth, "-r", REPEAT, "-o", "jsonl"]
        *_, prefill, decode = self._run("llama-bench", gguf, *options)
        return Speeds(median(prefill["samples_ts"]), median(decode["samples_ts"]))

    def _batched(self, gguf: Path, batch: int) -> Speeds:
        options = ["-c", batch * (PROMPT + GENERATE + 256), "-npp", PROMPT, "-ntg", GENERATE]
        batches = ",".join([str(batch)] * (1 + BATCH_REPEAT))
        _, *runs = self._run("llama-batched-bench", gguf, *options, "-npl", batches, "--output-format", "jsonl")
        return Speeds(median(run["speed_pp"] for run in runs), median(run["speed_tg"] for run in runs))
