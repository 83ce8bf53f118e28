#!/usr/bin/env python3
"""Put the checkpoints of tests/fixtures through llama.cpp's converter, into the GGUF files beside this script.

Needs llama.cpp's source, and the converter's own requirements: torch, transformers and sentencepiece.
The fixtures have no tokenizer, so the files have none.
"""

import argparse
import importlib
import json
import logging
import sys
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
    "deepseek-v3": ({}, {}),
    "glm5-base": ({}, {}),
    "glm5-shared-mtp": ({}, {}),
    "nemotron-h-dense": ({}, {}),
    "nemotron-h-moe": ({}, {}),
    "nemotron-h-latent-mtp": (SMALL_HEADS, {}),
    "nemotron-h-latent-mtp.puzzle": (SMALL_HEADS | PUZZLE, {}),
    "sarvam-moe": ({}, {}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder of llama.cpp's source")
    source = parser.parse_args().source
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    conversion, gguf = importlib.import_module("conversion"), importlib.import_module("gguf")
    logging.disable(logging.WARNING)

    for name, (keys, options) in FILES.items():
        folder = HERE.parent / "fixtures" / name.split(".")[0]
        # The config goes in as it is written. Some releases of transformers rename keys that the converter needs.
        config = json.loads((folder / "config.json").read_text()) | keys
        converter = conversion.get_model_class(config["architectures"][0])
        model = converter(folder, gguf.LlamaFileType.MOSTLY_BF16, HERE / f"{name}.gguf", hparams=config, **options)
        model.set_vocab = model._set_vocab_none
        model.write()


if __name__ == "__main__":
    main()
