#!/usr/bin/env python3
"""Measures how far quantised copies of a Llama checkpoint are from the original, on a CPU and apart from warpweft.

A copy is a GGUF file, or a folder from `warpweft quantize`. Its weights are restored to floats and run in transformers,
so a model of 1.7B takes a few minutes a copy. The text is scored as `warpweft perplexity` scores it. The script needs
torch, transformers and gguf.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer, PretrainedConfig, PreTrainedModel

WINDOW = 512
GROUP = 16
BLOCK = 32
SUPER_BLOCK = 256

Weights = Iterator[tuple[str, torch.Tensor]]


def from_gguf(file: Path, config: PretrainedConfig, names: list[str]) -> Weights:
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    original = {name_map.get_name(name, try_suffixes=[".weight"]): name for name in names}
    rotated_heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    for tensor in gguf.GGUFReader(file).tensors:
        weight = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type).copy())
        # The converter interleaves the two halves of each rotated head.
        if heads := rotated_heads.get(tensor.name.split(".")[-2]):
            weight = weight.reshape(heads, -1, 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        yield original[tensor.name], weight


def fields(plane: torch.Tensor, bits: int) -> torch.Tensor:
    """Unpacks rows of words. Byte `j` of a word has weight `j` in its lowest bits, then weight `4 + j`, and so on."""
    words = plane.reshape(len(plane), -1, 4)
    return torch.cat([words >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(1)


def restore(codes: torch.Tensor, scales: torch.Tensor, padded: int) -> torch.Tensor:
    """Returns a module's weights without their row scales. The widths of its tensors tell its format."""
    groups, super_blocks = padded // GROUP, -(-padded // SUPER_BLOCK)
    if codes.shape[1] != padded:
        codes = (fields(codes, 4) << 4).view(torch.int8) >> 4
    codes = codes.view(torch.int8)
    if scales.shape[1] == groups:
        byte = scales.int()
        factors = (1 - 2 * (byte >> 7)) * (1 + (byte & 15) / 16) * 2.0 ** ((byte >> 4 & 7) - 7)
    else:
        low_bytes = scales.shape[1] - 4 * super_blocks - 4 * -(-groups // 4)
        low_bits = 8 * low_bytes // padded
        codes = codes * (1 << low_bits) + fields(scales[:, :low_bytes], low_bits).view(torch.int8)
        super_scales = scales[:, -4 * super_blocks :].contiguous().view(torch.float16)[:, ::2].float()
        factors = super_scales.repeat_interleave(SUPER_BLOCK // GROUP, 1)[:, :groups]
        factors = factors * scales[:, low_bytes : low_bytes + groups].view(torch.int8)
    return (codes.reshape(-1, groups, GROUP) * factors[..., None]).flatten(1)


def from_warpweft(folder: Path, columns: dict[str, int]) -> Weights:
    for path in sorted(folder.glob("*.safetensors")):
        for name in safe_open(path, "pt").offset_keys():
            if name.endswith(".codes"):
                module = name.removesuffix(".codes")
                codes, scales, rows = (read(folder, f"{module}.{it}") for it in ("codes", "group_scales", "row_scales"))
                width = columns[f"{module}.weight"]
                yield f"{module}.weight", restore(codes, scales, -(-width // BLOCK) * BLOCK)[:, :width] * rows[:, None]


def read(folder: Path, name: str) -> torch.Tensor:
    index = folder / "model.safetensors.index.json"
    file = json.loads(index.read_text())["weight_map"][name] if index.exists() else "model.safetensors"
    return safe_open(folder / file, "pt").get_tensor(name)


def log_probabilities(model: PreTrainedModel, windows: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return torch.cat([model(window[None]).logits[0, :-1].log_softmax(-1) for window in windows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the original: a folder or a hub id")
    parser.add_argument("text", type=Path)
    parser.add_argument("copies", type=Path, nargs="+")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(args.model)(args.text.read_text(), add_special_tokens=False).input_ids
    windows = torch.tensor(ids[: len(ids) // WINDOW * WINDOW]).reshape(-1, WINDOW)
    parameters = dict(model.named_parameters())
    reference = log_probabilities(model, windows)

    def report(name: str, found: torch.Tensor, size: int) -> None:
        row = {
            "name": name,
            "bits_per_weight": round(8 * size / model.num_parameters(), 2),
            "kl_divergence": round(float((reference.exp() * (reference - found)).sum(-1).mean()), 4),
            "top_token_agreement": round(float((reference.argmax(-1) == found.argmax(-1)).float().mean()), 3),
            "perplexity": round(float((-found.gather(1, windows[:, 1:].reshape(-1, 1)).mean()).exp()), 3),
        }
        print(json.dumps(row), flush=True)

    report("original", reference, 2 * model.num_parameters())
    for copy in args.copies:
        if copy.is_dir():
            weights = from_warpweft(copy, {name: weight.shape[-1] for name, weight in parameters.items()})
            size = sum(file.stat().st_size for file in copy.glob("*.safetensors"))
        else:
            weights = from_gguf(copy, model.config, list(parameters))
            size = sum(tensor.n_bytes for tensor in gguf.GGUFReader(copy).tensors)
        for name, weight in weights:
            parameters[name].data.copy_(weight)
        report(copy.name, log_probabilities(model, windows), size)


if __name__ == "__main__":
    main()
