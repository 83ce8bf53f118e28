"""Checks that a model in ggml's types gives the logits of the weights that the `gguf` package restores from it.

One model has all types side by side, and another has quantised latent attention and experts. With --all, each type
also gets a model of its own. Needs gguf and numpy.
"""

import argparse
import json
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

LIMIT = 2e-4  # of ‖logits − expected‖ / ‖expected − its mean‖, at any position
WIDTH, LAYERS, VOCABULARY = 256, 2, 96
IDS = [(7 * position * position + 3) % VOCABULARY for position in range(21)]

# Where a block has its scales in f16. All its other bytes may be anything.
SCALES = {
    **dict.fromkeys(["Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS", "IQ3_S"], slice(0, 2)),
    **dict.fromkeys(["Q5_1", "Q4_K", "Q5_K"], slice(0, 4)),
    "Q3_K": slice(108, 110),
    "Q6_K": slice(208, 210),
}
TYPES = ["F32", "F16", "BF16", "MXFP4", *SCALES]

Array = NDArray[Any]
# A model is its keys, with their types, and its tensors as they are stored, each with the name of its type.
Model = tuple[dict[str, tuple[Any, list[Any]]], dict[str, tuple[str, Array]]]


def restore(kind: str, stored: Array) -> Array:
    return np.asarray(gguf.dequantize(stored, gguf.GGMLQuantizationType[kind]), dtype=np.float32)


def random_matrix(rng: np.random.Generator, kind: str, rows: int, columns: int) -> Array:
    """Random bytes try every code and sub-scale, which a quantiser's output would not."""
    deviation, ggml_type = columns**-0.5, gguf.GGMLQuantizationType[kind]
    if kind not in SCALES:
        weights = rng.normal(0, deviation, (rows, columns)).astype(np.float32)
        return np.asarray(gguf.quantize(weights, ggml_type))
    values, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    blocks = rng.integers(0, 256, (rows * columns // values, block_bytes), dtype=np.uint8)
    shape = blocks[:, SCALES[kind]].shape[0], blocks[:, SCALES[kind]].shape[1] // 2
    scales = rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], (shape[0], 1))
    blocks[:, SCALES[kind]] = scales.astype("<f2").view(np.uint8)
    blocks[:, SCALES[kind]] = (scales * deviation / restore(kind, blocks).std()).astype("<f2").view(np.uint8)
    return blocks.reshape(rows, -1)


def llama(kinds: Iterator[str], is_tied: bool) -> Model:
    rng, whole = np.random.default_rng(0), gguf.GGUFValueType.UINT32
    sizes = {"block_count": LAYERS, "context_length": 64, "embedding_length": WIDTH, "feed_forward_length": 2 * WIDTH}
    sizes |= {"attention.head_count": 4, "attention.head_count_kv": 2}
    keys: dict[str, tuple[Any, list[Any]]] = {f"llama.{key}": (size, [whole]) for key, size in sizes.items()}
    keys["llama.attention.layer_norm_rms_epsilon"] = (1e-5, [gguf.GGUFValueType.FLOAT32])
    keys["general.architecture"] = ("llama", [gguf.GGUFValueType.STRING])

    in_layer = {"attn_q": WIDTH, "attn_k": WIDTH // 2, "attn_v": WIDTH // 2, "attn_output": WIDTH}
    in_layer |= {"ffn_gate": 2 * WIDTH, "ffn_up": 2 * WIDTH, "ffn_down": WIDTH}
    heights = {f"blk.{layer}.{name}": rows for layer in range(LAYERS) for name, rows in in_layer.items()}
    heights |= dict.fromkeys(["token_embd"] if is_tied else ["token_embd", "output"], VOCABULARY)
    tensors = {}
    for (name, rows), kind in zip(heights.items(), kinds, strict=False):
        tensors[f"{name}.weight"] = kind, random_matrix(rng, kind, rows, 2 * WIDTH if "down" in name else WIDTH)
    for norm in ["output", *(f"blk.{layer}.{part}" for layer in range(LAYERS) for part in ("attn", "ffn"))]:
        tensors[f"{norm}_norm.weight"] = "F32", rng.uniform(0.5, 1.5, WIDTH).astype(np.float32)
    return keys, tensors


def quantised_glm() -> Model:
    """The GLM-5 fixture, with the gate and the up projection of its first experts in one tensor."""
    reader = gguf.GGUFReader(Path(__file__).with_name("glm5-base.gguf"))
    keys = {key: (field.contents(), field.types) for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    weights = {tensor.name: restore(tensor.tensor_type.name, tensor.data) for tensor in reader.tensors}
    halves = [weights.pop(f"blk.1.ffn_{half}_exps.weight") for half in ("gate", "up")]
    weights["blk.1.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)
    kinds, tensors = cycle(["Q8_0", "Q4_0", "Q5_1", "Q5_0", "MXFP4"]), {}
    for name, values in weights.items():
        kind = "F32" if values.ndim == 1 or "ffn_gate_inp" in name or "indexer.proj" in name else next(kinds)
        tensors[name] = kind, np.asarray(gguf.quantize(values, gguf.GGMLQuantizationType[kind]))
    return keys, tensors


def restored(model: Model) -> Model:
    """The same weights in F32, with every projection in a tensor of its own."""
    keys, tensors = model[0], {name: ("F32", restore(*tensor)) for name, tensor in model[1].items()}
    for name in [name for name in tensors if "gate_up" in name]:
        for half, values in zip(["gate", "up"], np.split(tensors.pop(name)[1], 2, axis=1), strict=True):
            tensors[name.replace("gate_up", half)] = "F32", np.ascontiguousarray(values)
    return keys, tensors


def save(model: Model, path: Path) -> Path:
    keys, tensors = model
    writer = gguf.GGUFWriter(path, keys["general.architecture"][0])
    for key, (value, types) in keys.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, *types)
    for name, (kind, stored) in tensors.items():
        writer.add_tensor(name, stored, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def logits(program: str, model: Path, chunk: int) -> Array:
    ids, out = model.with_name("ids.json"), model.with_name("logits.safetensors")
    ids.write_text(json.dumps(IDS))
    options = ["--precision", "exact", "--chunk", str(chunk), "--ids", str(ids), "--out", str(out)]
    done = subprocess.run(
        [program, "logits", "--model", str(model), *options], check=False, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    data = out.read_bytes()
    return np.frombuffer(data, "<f4", offset=8 + struct.unpack_from("<Q", data)[0]).reshape(len(IDS), -1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of warpweft")
    parser.add_argument("--all", action="store_true", help="also check each type alone")
    args = parser.parse_args()
    cases: list[tuple[str, Callable[[], Model]]] = [
        ("all types", lambda: llama(cycle(TYPES), is_tied=False)),
        ("GLM-5", quantised_glm),
    ]

    def alone(kind: str) -> Callable[[], Model]:
        return lambda: llama(cycle([kind]), is_tied=True)

    failures = 0
    for name, make in cases + [(kind, alone(kind)) for kind in TYPES if args.all]:
        with tempfile.TemporaryDirectory() as folder:
            model = make()
            expected = logits(args.program, save(restored(model), Path(folder, "restored.gguf")), len(IDS))
            # The first step is a GEMM, and the second a GEMV.
            found = logits(args.program, save(model, Path(folder, "model.gguf")), len(IDS) - 1)
        spread = np.linalg.norm(expected - expected.mean(axis=1, keepdims=True), axis=1)
        error = float((np.linalg.norm(found - expected, axis=1) / spread).max())
        failures += not error <= LIMIT
        print(f"{name:10} {error:.1e} {'ok' if error <= LIMIT else 'FAILED'}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
