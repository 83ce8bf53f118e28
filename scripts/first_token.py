#!/usr/bin/env python3
"""Writes a random bf16 checkpoint for a Llama config, and times `warpweft run` from its start to its first token."""

import argparse
import json
import math
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

POOL = 32_000_003  # weights drawn once and repeated; prime, so that rows differ


def tensor_shapes(config: dict[str, Any]) -> dict[str, list[int]]:
    width, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": [width],
        "self_attn.q_proj": [width, width],
        "self_attn.k_proj": [kv_width, width],
        "self_attn.v_proj": [kv_width, width],
        "self_attn.o_proj": [width, width],
        "post_attention_layernorm": [width],
        "mlp.gate_proj": [inner, width],
        "mlp.up_proj": [inner, width],
        "mlp.down_proj": [width, inner],
    }
    shapes = {"model.embed_tokens": [vocabulary, width], "model.norm": [width], "lm_head": [vocabulary, width]}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def write_checkpoint(config: Path, folder: Path) -> None:
    shutil.copy(config, folder / "config.json")
    header, total = {}, 0
    for name, shape in tensor_shapes(json.loads(config.read_text())).items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [total, total + 2 * math.prod(shape)]}
        total += 2 * math.prod(shape)
    floats = np.random.default_rng(0).normal(0, 0.02, POOL).astype("<f4")
    pool = (floats.view("<u4") >> 16).astype("<u2").tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, total, len(pool)):
            file.write(pool[: total - start])


def seconds_to_first_token(warpweft: Path, folder: Path, quant: str) -> float:
    (folder / "ids.json").write_text(json.dumps(list(range(1, 33))))
    options = ["--model", str(folder), "--ids", str(folder / "ids.json"), "--quant", quant, "--max-tokens", "1"]
    start = time.perf_counter()
    with subprocess.Popen([warpweft.resolve(), "run", *options], stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        raise SystemExit(process.returncode)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("warpweft", type=Path, help="the warpweft program")
    parser.add_argument("config", type=Path)
    parser.add_argument("--scratch", default="/dev/shm", help="room for the checkpoint (default: %(default)s)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        write_checkpoint(args.config, Path(folder))
        for quant in ["none", "q4"]:
            print(f"--quant {quant}: {seconds_to_first_token(args.warpweft, Path(folder), quant):.1f} s", flush=True)


if __name__ == "__main__":
    main()
