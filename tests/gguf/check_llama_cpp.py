"""Checks warpweft against llama.cpp on real files: its vocabularies, and SmolLM2-135M-Instruct in Q4_K_M.

scripts/test-gguf makes the files and runs this. Needs gguf and numpy, and llama-perplexity on PATH.
"""

import argparse
import json
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np

RELEASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).resolve().parent.parent / "cli/smollm2/text.txt"
VOCABULARIES = ["llama-spm", "llama-bpe", "qwen2", "gpt-2", "starcoder", "deepseek-coder", "gemma-4"]
SEPARATOR = "\n__ggml_vocab_test__\n"
WINDOW, WINDOWS = 256, 2


def run(*command: object) -> str:
    done = subprocess.run(
        [str(word) for word in command], check=False, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout if "--json" in command else done.stdout + done.stderr


def prompt(program: str, model: object, folder: Path, *contents: str) -> Any:  # noqa: ANN401
    request = folder / "request.json"
    roles = ["user", "assistant"]
    messages = [{"role": roles[index % 2], "content": content} for index, content in enumerate(contents)]
    request.write_text(json.dumps({"messages": messages}))
    return json.loads(run(program, "prompt", "--model", model, "--request", request, "--json"))


def read_cases(vocabulary: Path) -> list[str]:
    return Path(f"{vocabulary}.inp").read_bytes().decode().split(SEPARATOR)[:-1]


def wrong_cases(program: str, vocabulary: Path, folder: Path) -> list[str]:
    """Encodes llama.cpp's test cases as one conversation, whose template puts a control token after each."""
    reader = gguf.GGUFReader(vocabulary)
    keys = {key: field for key, field in reader.fields.items() if key.startswith("tokenizer.ggml.")}
    end = int(keys["tokenizer.ggml.eos_token_id"].contents())
    writer = gguf.GGUFWriter(folder / "vocabulary.gguf", "llama")
    for key, field in keys.items():
        writer.add_key_value(key, field.contents(), *field.types)
    writer.add_chat_template("{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()

    outputs = Path(f"{vocabulary}.out").read_text().split("\n")
    cases = [
        (text, [int(id) for id in line.split()]) for text, line in zip(read_cases(vocabulary), outputs, strict=False)
    ]
    cases = [case for case in cases if case[0]]
    # A conversation ends with the user's turn.
    cases += cases[:1] * (1 - len(cases) % 2)
    found: list[list[int]] = [[]]
    for id in prompt(program, folder / "vocabulary.gguf", folder, *(text for text, _ in cases))["ids"]:
        found.append([]) if id == end else found[-1].append(id)
    return [text for (text, expected), ids in zip(cases, found[:-1], strict=True) if ids != expected]


def our_perplexity(program: str, model: Path, ids: list[int], folder: Path) -> float:
    """Scores the second half of each window, as llama-perplexity does."""
    nats = []
    for start in range(0, WINDOW * WINDOWS, WINDOW):
        window = ids[start : start + WINDOW]
        (folder / "ids.json").write_text(json.dumps(window))
        run(program, "logits", "--model", model, "--ids", folder / "ids.json", "--out", folder / "logits")
        data = (folder / "logits").read_bytes()
        logits = np.frombuffer(data, "<f4", offset=8 + struct.unpack_from("<Q", data)[0]).reshape(WINDOW, -1)
        for position in range(WINDOW // 2, WINDOW - 1):
            nats.append(np.logaddexp.reduce(logits[position].astype(float)) - logits[position, window[position + 1]])
    return float(np.exp(np.mean(nats)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of warpweft")
    parser.add_argument("source", type=Path, help="the folder of llama.cpp's source")
    parser.add_argument("model", type=Path, help="SmolLM2-135M-Instruct in Q4_K_M")
    args = parser.parse_args()
    failures = 0

    def report(name: str, is_right: bool, figures: object) -> None:
        nonlocal failures
        failures += not is_right
        print(f"{name}: {'ok' if is_right else 'FAILED'}, {figures}", flush=True)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for vocabulary in VOCABULARIES:
            wrong = wrong_cases(args.program, args.source / f"models/ggml-vocab-{vocabulary}.gguf", folder)
            report(vocabulary, not wrong, f"wrong cases: {wrong}")

        texts = ["".join(read_cases(args.source / "models/ggml-vocab-gpt-2.gguf")), "<|im_end|>", TEXT.read_text()]
        found, expected = (prompt(args.program, model, folder, *texts) for model in (args.model, RELEASE))
        report("SmolLM2's ids", found["ids"] == expected["ids"], f"{len(found['ids'])} tokens")

        tokens = run("llama-tokenize", "-m", args.model, "-f", TEXT, "--ids", "--no-escape", "--log-disable")
        ours = our_perplexity(args.program, args.model, json.loads(tokens[: tokens.index("]") + 1]), folder)
        output = run("llama-perplexity", "-m", args.model, "-f", TEXT, "-c", WINDOW, "--chunks", WINDOWS)
        theirs = float(re.findall(r"PPL = ([\d.]+)", output)[-1])
        report("SmolLM2's perplexity", abs(ours / theirs - 1) <= 0.01, f"{ours:.4f} against llama.cpp's {theirs}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
