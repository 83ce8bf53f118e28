"""A model on several logical devices, and on two MPI ranks."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import FAMILIES, FIXTURES, ROOT, WARPWEFT, fixture_server, tokens

sys.path.append(str(ROOT / "tests/oracle"))
from check import position_errors, read_tensor

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
TWO_RANKS = [*MPIRUN, "-n", "2"]


def run(*command):
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600, check=False)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_the_reference(name, tmp_path):
    fixture, ids, out = FIXTURES / name, tmp_path / "ids.json", tmp_path / "logits.safetensors"
    (_, vocabulary), expected = read_tensor(fixture / "expected.safetensors", "logits")
    ids.write_text(json.dumps(read_tensor(fixture / "expected.safetensors", "input_ids", "I32")[1][:60]))
    layers = json.loads(run(WARPWEFT, "inspect", "--model", fixture, "--gpu-memory=1GB", "--json").stdout)["layers"]
    command = [WARPWEFT, "logits", "--model", fixture, "--ids", ids, "--out", out, "--precision=exact", "--chunk=20"]
    for split in [[*command, "--device", ",".join("0" * layers)], [*TWO_RANKS, *command]]:
        done = run(*split)
        assert done.returncode == 0, done.stderr
        assert max(position_errors(read_tensor(out, "logits")[1], expected[: 60 * vocabulary], vocabulary)) < 2e-4
        out.unlink()


def test_ranks_serve_batches_prefixes_and_a_draft_until_one_of_them_dies():
    name, prompts = "sarvam-mla-eagle3", [tokens(0, 32) + tokens(seed, 9) for seed in range(1, 4)]
    with fixture_server(name) as server:
        expected = [server.ids(prompt, max_tokens=30) for prompt in prompts]
    with fixture_server(name, f"--draft={FIXTURES / name}/draft", launcher=TWO_RANKS) as server:
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(lambda prompt: server.ids(prompt, max_tokens=30), prompts)) == expected
        metrics = server.metrics()
        assert metrics["cached_tokens_total"] >= 64
        assert 0 < metrics["accepted_tokens_total"] < metrics["drafted_tokens_total"]

        os.kill(int(re.search(r"rank 1 \(process (\d+)\)", server.stderr())[1]), signal.SIGKILL)
        assert server.process.wait(60) != 0
        assert "rank 1 with PID" in server.log_text()


def test_a_rank_with_another_checkpoint_or_with_none_ends_the_job(tmp_path):
    other = shutil.copytree(FIXTURES / "llama", tmp_path / "other")
    weights = bytearray((other / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (other / "model.safetensors").write_bytes(weights)
    (tmp_path / "ids.json").write_text("[1, 2]")
    rank = ["-n", "1", WARPWEFT, "run", "--ids", tmp_path / "ids.json", "--model"]
    for model, message in [(other, "rank 1 holds another checkpoint"), (tmp_path / "absent", "rank 1: there is no")]:
        done = run(*MPIRUN, *rank, FIXTURES / "llama", ":", *rank, model)
        assert done.returncode != 0
        assert message in done.stderr
