#!/usr/bin/env python3
"""Put the checkpoints of tests/fixtures through llama.cpp's converter, into the GGUF files beside this script.

Needs llama.cpp's source, and the converter's own requirements: torch, transformers and sentencepiece.
The fixtures have no tokenizer, so the files have none.
"""

import argparse
import importlib
import json
import logging
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
Json = dict[str, Any]

# The latent experts as a Puzzle model describes them. The converter cannot store nemotron-h-puzzle itself, whose layers
# differ in their number of experts.
PUZZLE_EXPERTS = {"block_type": "moe", "moe_intermediate_size": 32, "num_experts_per_tok": 5}
PUZZLE = {
    "architectures": ["NemotronHPuzzleForCausalLM"],
    "block_configs": [
        {"block_type": "mamba"},
        PUZZLE_EXPERTS,
        {"block_type": "mamba"},
        {"block_type": "attention"},
        PUZZLE_EXPERTS,
    ],
}
# The converter checks the Mamba heads against a size of 64 unless it is told another.
SMALL_HEADS = {"d_head": 16}

# Each file's name starts with its fixture's. The values are keys to add to the config, and the converter's options.
FILES: dict[str, tuple[Json, Json]] = {
    "llama": ({}, {}),
    "llama.fused": ({}, {"fuse_qkv": True, "split_max_tensors": 16}),
    "qwen2": ({}, {}),
    "qwen3": ({}, {}),
    "qwen3-yarn": ({}, {}),
    "qwen3-moe": ({}, {}),
    "mistral3": ({}, {}),
    "gpt-oss-mxfp4": ({}, {}),
    "gemma4-e": ({}, {}),
    "gemma4-unified": ({}, {}),
    "gemma4-moe": ({}, {}),
    "qwen35-dense": ({}, {}),
    "qwen35-moe": ({}, {}),
    "deepseek-v3": ({}, {}),
    "glm5-base": ({}, {}),
    "glm5-shared-mtp": ({}, {}),
    "nemotron-h-dense": ({}, {}),
    "nemotron-h-moe": ({}, {}),
    "nemotron-h-latent-mtp": (SMALL_HEADS, {}),
    "nemotron-h-latent-mtp.puzzle": (SMALL_HEADS | PUZZLE, {}),
    "sarvam-moe": ({}, {}),
}


def with_token_count(folder: Path, config: Json, scratch: Path) -> Path:
    """A copy of a fixture with a made-up tokenizer, to whose length Gemma's converter cuts the embedding."""
    copy = Path(shutil.copytree(folder, scratch / folder.name))
    tokens = list(range(config.get("text_config", config)["vocab_size"]))
    (copy / "tokenizer.json").write_text(json.dumps({"model": {"vocab": tokens}, "added_tokens": []}))
    return copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder of llama.cpp's source")
    parser.add_argument("names", nargs="*", metavar="name", help="the files to make; default: all")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in FILES]:
        parser.error(f"unknown file {unknown[0]!r}; choose from {', '.join(FILES)}")
    sys.path[:0] = [str(args.source), str(args.source / "gguf-py")]
    conversion, gguf = importlib.import_module("conversion"), importlib.import_module("gguf")
    logging.disable(logging.WARNING)

    for name in args.names or FILES:
        keys, options = FILES[name]
        folder = HERE.parent / "fixtures" / name.split(".")[0]
        # The config goes in as it is written. Some releases of transformers rename keys that the converter needs.
        config = json.loads((folder / "config.json").read_text()) | keys
        converter = conversion.get_model_class(config["architectures"][0])
        with tempfile.TemporaryDirectory() as scratch:
            source = with_token_count(folder, config, Path(scratch)) if name.startswith("gemma") else folder
            model = converter(source, gguf.LlamaFileType.MOSTLY_BF16, HERE / f"{name}.gguf", hparams=config, **options)
            # Mistral's converter hands its work to another.
            model = getattr(model, "impl", model)
            model.set_vocab = model._set_vocab_none
            model.write()


if __name__ == "__main__":
    main()
