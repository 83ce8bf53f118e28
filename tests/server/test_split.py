"""A model on several logical devices, and on MPI ranks."""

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


def assert_logits_match(name, folder, launcher, *options):
    fixture, ids, out = FIXTURES / name, folder / "ids.json", folder / "logits.safetensors"
    (_, vocabulary), expected = read_tensor(fixture / "expected.safetensors", "logits")
    ids.write_text(json.dumps(read_tensor(fixture / "expected.safetensors", "input_ids", "I32")[1][:60]))
    command = [WARPWEFT, "logits", "--model", fixture, "--ids", ids, "--out", out, "--precision=exact", "--chunk=20"]
    done = run(*launcher, *command, *options)
    assert done.returncode == 0, done.stderr
    assert max(position_errors(read_tensor(out, "logits")[1], expected[: 60 * vocabulary], vocabulary)) < 2e-4
    out.unlink()
    return done.stderr


def inspect(model, *options):
    return run(WARPWEFT, "inspect", "--model", model, "--gpu-memory=24GB", *options)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_the_reference(name, tmp_path):
    layers = json.loads(inspect(FIXTURES / name, "--json").stdout)["layers"]
    assert_logits_match(name, tmp_path, [], "--device", ",".join("0" * layers))
    assert_logits_match(name, tmp_path, TWO_RANKS)


def test_logits_match_the_reference_under_tensor_parallelism(tmp_path):
    name, tensor = "nemotron-h-moe", "--parallel=tensor"
    assert_logits_match(name, tmp_path, [], tensor, "--device=0,0")
    assert "has shard 2 of 2 of layers 0 to 6" in assert_logits_match(name, tmp_path, TWO_RANKS, tensor)
    said = assert_logits_match(name, tmp_path, [*MPIRUN, "-n", "4"], tensor, "--split=3")
    assert re.search(r"rank 2 .* has shard 1 of 2 of layers 0 to 2", said)


def test_inspect_shows_each_devices_shard(tmp_path):
    shutil.copy(ROOT / "models/ripple-65b-preview.json", tmp_path / "config.json")
    options = ["--quant=q4", "--parallel=tensor", "--device=0,1"]
    placement = json.loads(inspect(tmp_path, *options, "--json").stdout)["placement"]
    assert [(part["rank"], part["ranks"], part["first_layer"]) for part in placement] == [(0, 2, 0), (1, 2, 0)]
    assert all(15e9 < part["gpu_weight_bytes"] < 22e9 for part in placement)
    assert "shard 2 of 2 of layers 0 to" in inspect(tmp_path, *options).stdout
    refused = inspect(tmp_path, *options, "--split=10,20")
    assert refused.returncode == 1
    assert "needs 3, 6, 9, … of them, not 2" in refused.stderr


def test_the_benchmark_times_one_rank_alone():
    work = ["--prompt=20", "--generate=2", "--repeat=1", "--precision=exact", "--json"]
    command = [WARPWEFT.with_name("warpweft-bench"), "--model", FIXTURES / "llama", *work]
    whole, rank = (json.loads(run(*command, *options).stdout) for options in ([], ["--one-rank-of=2"]))
    assert whole["all_reduce"] is None
    assert rank["all_reduce"]["ranks"] == 2
    assert rank["all_reduce"]["decode_s"] > 0
    assert rank["bytes_per_token"] < 0.7 * whole["bytes_per_token"]


@pytest.mark.parametrize("parallel", ["layers", "tensor"])
def test_ranks_serve_batches_prefixes_and_a_draft_until_one_of_them_dies(parallel):
    name, prompts = "sarvam-mla-eagle3", [tokens(0, 32) + tokens(seed, 9) for seed in range(1, 4)]
    with fixture_server(name) as server:
        expected = [server.ids(prompt, max_tokens=30) for prompt in prompts]
    with fixture_server(
        name, f"--draft={FIXTURES / name}/draft", f"--parallel={parallel}", launcher=TWO_RANKS
    ) as server:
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
