"""Runs `BINARY logits` on fixtures and compares the result with expected.safetensors. Standard library only.

A position's error is ‖logits − expected‖ / ‖expected − its mean‖. A logit that is not finite fails every mode.
"""

from __future__ import annotations

import argparse
import json
import math
import shlex
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

MARGIN = 2e-5  # f32 may fall on either side of a top-k cut that is closer than this

# Limits on quantiles of the positions' errors. Lower precision flips top-k cuts at some positions,
# so only the exact modes can bound the worst one.
QUANTILES = {"median": 0.5, "p75": 0.75, "worst": 1.0}
EXACT = {"worst": 2e-4}
# The figures below were measured once, by simulating the rounding in the reference models.
FAST = {"median": 0.075, "p75": 0.15}  # f16 gave at most 0.003 and 0.005; with an early cut flipped, 0.025 and 0.05
Q8 = {"median": 0.15, "p75": 0.25}  # round-to-nearest blocks of 32 with int8 activations gave at most 0.06 and 0.08
Q4 = {"median": 0.7}  # gave 0.2 to 0.57, as most mistakes do, so this catches only garbage, which gave 0.76 or more


@dataclass(frozen=True)
class Mode:
    options: str
    limits: dict[str, float]
    chunk: int | None = None  # None: the whole sequence in one step
    adapter: bool = False


MODES = {
    "exact": Mode("--precision exact", EXACT),
    "chunked": Mode("--precision exact", EXACT, chunk=7),
    "decode": Mode("--precision exact", EXACT, chunk=1),
    "portable": Mode("--precision exact --portable", EXACT),
    "fast": Mode("", FAST),
    "fast-decode": Mode("", FAST, chunk=1),
    "fast-portable": Mode("--portable", FAST),
    "q8": Mode("--quant q8", Q8),
    "q8-decode": Mode("--quant q8", Q8, chunk=1),
    "q8-int8": Mode("--quant q8 --without matrices", Q8),
    "q8-f16": Mode("--quant q8 --without matrices,int8", Q8),
    "q8-medium": Mode("--quant q8", Q8, chunk=40),
    "q4-medium": Mode("--quant q4", Q4, chunk=24),
    "q4": Mode("--quant q4", Q4),
    "q4-decode": Mode("--quant q4", Q4, chunk=1),
    "lora": Mode("--precision exact", EXACT, adapter=True),
}


class Failure(Exception):
    """Why a check could not be scored."""


def read_tensor(path: Path, name: str, dtype: str = "F32") -> tuple[list[int], tuple[float, ...]]:
    """The shape and the flat values of one tensor in a safetensors file."""
    try:
        data = path.read_bytes()
        start = 8 + struct.unpack_from("<Q", data)[0]
        header = json.loads(data[8:start])
        if name not in header:
            raise Failure(f"{path.name} has no tensor {name}")
        entry = header[name]
        if entry["dtype"] != dtype:
            raise Failure(f"{name} is {entry['dtype']}, not {dtype}")
        first, last = entry["data_offsets"]
        layout = f"<{math.prod(entry['shape'])}{'f' if dtype == 'F32' else 'i'}"
        return entry["shape"], struct.unpack(layout, data[start + first : start + last])
    except (OSError, ValueError, KeyError, TypeError, struct.error) as problem:
        raise Failure(f"cannot read {path.name}: {problem}") from problem


def selected_keys(fixture: Path) -> int | None:
    """How many keys a position attends to, in a model with sparse attention."""
    try:
        count: int | None = json.loads((fixture / "config.json").read_text()).get("index_topk")
        return count
    except (OSError, ValueError) as problem:
        raise Failure(f"cannot read config.json: {problem}") from problem


def position_errors(logits: tuple[float, ...], expected: tuple[float, ...], vocab: int) -> list[float]:
    errors = []
    for first in range(0, len(expected), vocab):
        row = expected[first : first + vocab]
        spread = math.dist(row, [math.fsum(row) / vocab] * vocab)
        errors.append(math.dist(logits[first : first + vocab], row) / spread)
    return errors


def quantile(values: list[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


def run_logits(
    args: argparse.Namespace, fixture: Path, mode: Mode, ids: list[int]
) -> tuple[list[int], tuple[float, ...]]:
    with tempfile.TemporaryDirectory() as folder:
        prompt, out = Path(folder, "ids.json"), Path(folder, "logits.safetensors")
        prompt.write_text(json.dumps(ids))
        command = [args.binary, "logits", "--model", str(fixture), "--ids", str(prompt), "--out", str(out)]
        command += ["--chunk", str(mode.chunk or len(ids)), *mode.options.split(), *shlex.split(args.extra)]
        if mode.adapter:
            command += ["--lora", str(fixture / "adapter")]
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=args.timeout, check=False
            )
        except subprocess.TimeoutExpired as problem:
            raise Failure(f"no result after {args.timeout:g} s") from problem
        except OSError as problem:
            raise Failure(f"cannot run {args.binary}: {problem.strerror}") from problem
        if done.returncode:
            ending = f"signal {-done.returncode}" if done.returncode < 0 else f"exit {done.returncode}"
            said = " ".join(done.stderr.decode(errors="replace").split())[-200:]
            raise Failure(f"{ending}: {said}" if said else ending)
        return read_tensor(out, "logits")


def input_ids(fixture: Path) -> list[int]:
    return [int(value) for value in read_tensor(fixture / "expected.safetensors", "input_ids", "I32")[1]]


def score(fixture: Path, mode: Mode, found: list[int], logits: tuple[float, ...]) -> tuple[bool, str]:
    """Whether logits of the shape `found` pass the mode, and their figures."""
    source = fixture / "expected.safetensors"
    shape, expected = read_tensor(source, "logits_with_adapter" if mode.adapter else "logits")
    clear = [margin >= MARGIN for margin in read_tensor(source, "margin")[1]]
    if not any(clear):
        raise Failure("no position is clear of ties; make the fixture with another seed")
    if found != shape:
        raise Failure(f"shape {found}, not {shape}")
    for index, value in enumerate(logits):
        if not math.isfinite(value):
            raise Failure(f"{value} at position {index // shape[1]}")

    errors, note = position_errors(logits, expected, shape[1]), ""
    if "--quant" in mode.options and (kept := selected_keys(fixture)) and kept < len(errors):
        # Quantised weights change which keys an indexer selects at most later positions, and that swamps the rest.
        errors, note = errors[:kept], f" (first {kept} positions)"
    if "worst" in mode.limits:
        errors = [error if counts else 0.0 for error, counts in zip(errors, clear, strict=True)]
        over = [position for position, error in enumerate(errors) if error > mode.limits["worst"]]
        note = f" from position {over[0]}" if over else ""
        note += "" if all(clear) else f" ({clear.count(False)} positions ignored)"
    passed, figures = True, []
    for name, limit in mode.limits.items():
        value = quantile(errors, QUANTILES[name])
        passed &= value <= limit
        figures.append(f"{name} {value:.2g}" + ("" if value <= limit else f" > {limit:g}"))
    return passed, ", ".join(figures) + note


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the warpweft executable")
    parser.add_argument("fixtures", nargs="+", type=Path, metavar="fixture", help="a fixture's folder")
    parser.add_argument("--modes", nargs="+", default=list(MODES), help=f"default: all of {', '.join(MODES)}")
    parser.add_argument("--extra", default="", help="more options for the binary, as in --extra='--device 1'")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one run; default: %(default)s")
    args = parser.parse_args()
    names = list(dict.fromkeys(name for word in args.modes for name in word.split(",")))
    if unknown := [name for name in names if name not in MODES]:
        parser.error(f"unknown mode {unknown[0]!r}; choose from {', '.join(MODES)}")

    outcomes = []
    for fixture in args.fixtures:
        parts = []
        for name in names:
            if MODES[name].adapter and not (fixture / "adapter").is_dir():
                continue
            try:
                found, logits = run_logits(args, fixture, MODES[name], input_ids(fixture))
                passed, detail = score(fixture, MODES[name], found, logits)
            except Failure as failure:
                passed, detail = False, str(failure)
            outcomes.append(passed)
            parts.append(f"{name} {'ok' if passed else 'FAIL'} [{detail}]")
        print(f"{fixture.name}: {'  '.join(parts) or 'no mode applies'}", flush=True)
    print(f"{sum(outcomes)} of {len(outcomes)} checks pass")
    return 0 if outcomes and all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
