"""Three models on a GPU that has room for two."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

from support import FIXTURES, WARPWEFT, Server, eventually, fixture_server, tokens

MODELS = {"a": "llama", "b": "qwen3", "c": "nemotron-h-moe"}
OPTIONS = ["--precision=exact", "--context=256", *(f"--model={name}={FIXTURES / it}" for name, it in MODELS.items())]


def loaded(server):
    return {model["name"]: model for model in json.loads(server.send("GET", "/api/ps").text)["models"]}


def test_each_answers_as_its_own_server_would_and_memory_returns():
    prompts = [tokens(seed, 10 + 9 * seed) for seed in range(3)]
    expected = {}
    for name, fixture in MODELS.items():
        with fixture_server(fixture) as alone:
            expected[name] = [alone.ids(prompt) for prompt in prompts]
    with Server(None, *OPTIONS, "--gpu-memory=8GB") as roomy:
        for name in MODELS:
            roomy.ids(prompts[0], model=name)
        sizes = sorted(model["size_vram"] for model in loaded(roomy).values())
    budget = sum(sizes) - sizes[0] // 2

    with Server(None, *OPTIONS, f"--gpu-memory={budget}") as server:
        assert (loaded(server), server.metrics()["gpu_allocated_bytes"]) == ({}, 0)
        for name in "abcab":
            assert server.ids(prompts[0], model=name) == expected[name][0]
            assert name in loaded(server) and len(loaded(server)) <= 2
        assert server.metrics("a")["loads_total"] == 2
        assert 0 < server.metrics()["gpu_allocated_bytes"] <= budget
        listed = subprocess.run([WARPWEFT, "ps", f"--port={server.port}"], capture_output=True, text=True, check=True)
        assert sorted(line.split()[0] for line in listed.stdout.splitlines()) == ["NAME", "a", "b"]

        requests = [(name, index) for index in range(3) for name in MODELS]
        with ThreadPoolExecutor(len(requests)) as pool:
            answers = pool.map(lambda it: server.ids(prompts[it[1]], model=it[0]), requests)
            assert list(answers) == [expected[name][index] for name, index in requests]

        for name in loaded(server):
            server.post("/api/generate", {"model": name, "keep_alive": "1s"})
        eventually(lambda: not loaded(server) and server.metrics()["gpu_allocated_bytes"] == 0)
