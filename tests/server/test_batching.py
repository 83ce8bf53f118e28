"""A request gets the same alone, beside others, and after others."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import FAMILIES, FIXTURES, WARPWEFT, events, eventually, fixture_server, tokens


@pytest.mark.parametrize("name", FAMILIES)
def test_16_at_once_equal_each_alone(name):
    # Half of them start alike, and all grow into another page.
    prompts = [tokens(0, index % 2 * 32) + tokens(index + 1, 14 + index) for index in range(16)]
    with fixture_server(name) as server:
        alone = [server.ids(prompt, max_tokens=20) for prompt in prompts]
    for cache_tokens in [4096, 256]:
        with fixture_server(name, f"--cache-tokens={cache_tokens}") as server, ThreadPoolExecutor(16) as pool:
            assert list(pool.map(lambda prompt: server.ids(prompt, max_tokens=20), prompts)) == alone
            assert (server.metrics()["preemptions_total"] > 0) == (cache_tokens == 256)


@pytest.mark.parametrize("name", ["zaya-native", "nemotron-h-moe"])
def test_a_recurrent_model_goes_on_from_an_earlier_request(name):
    start = tokens(0, 100)
    with fixture_server(name) as server:
        reply = server.ids(start)
        server.ids(tokens(1, 50))
        longer = [start + reply + tokens(2, 9), start + tokens(3, 9), start]
        warm = [server.complete(prompt) for prompt in longer]
    assert [it["usage"]["prompt_tokens_details"]["cached_tokens"] for it in warm] == [107, 100, 99]
    for prompt, found in zip(longer, warm, strict=True):
        with fixture_server(name) as server:
            assert found["choices"][0]["token_ids"] == server.ids(prompt)


def test_a_request_chooses_its_adapter():
    with fixture_server("llama", "--name=base", f"--lora=tuned={FIXTURES}/llama/adapter") as server:
        assert '"tuned"' in server.send("GET", "/v1/models").text
        assert server.send("POST", "/v1/completions", {"model": "tune", "prompt": [1]}).status == 404
        with ThreadPoolExecutor(4) as pool:
            base, tuned, *again = pool.map(lambda it: server.ids(tokens(0, 40), model=it), ["base", "tuned"] * 2)
        assert again == [base, tuned]
    with fixture_server("llama") as server:
        assert server.ids(tokens(0, 40)) == base != tuned


def test_a_streamed_completion_has_the_same_tokens_and_scores():
    body = {"prompt": [tokens(0, 5), tokens(1, 9)], "max_tokens": 4, "echo": True, "logprobs": 1, "temperature": 0}
    with fixture_server("llama") as server:
        whole = server.complete(**body)["choices"]
        stream = server.send("POST", "/v1/completions", {**body, "stream": True, "ignore_eos": True}).text
    assert stream.endswith("data: [DONE]\n\n")
    for index, choice in enumerate(whole):
        chunks = [it["choices"][0] for it in events(stream) if it["choices"][0]["index"] == index]
        scores = [score for chunk in chunks for score in chunk["logprobs"]["token_logprobs"]]
        assert len(scores) == len(body["prompt"][index]) + 4
        assert scores == pytest.approx(choice["logprobs"]["token_logprobs"], abs=1e-3)


def test_a_tight_budget_means_fewer_sequences_at_once():
    command = [WARPWEFT, "inspect", "--json", "--precision=exact", "--context=256"]
    report = json.loads(subprocess.check_output([*command, "--model", FIXTURES / "nemotron-h-moe"]))
    with fixture_server("nemotron-h-moe", f"--gpu-memory={report['formats'][0]['total_bytes'] + 1000}") as server:
        assert "batches of up to 1," in server.stderr()
        first, second = server.complete(tokens(0, 20), n=2)["choices"]
        assert first["token_ids"] == second["token_ids"]


def test_the_cache_grows_under_load_and_is_given_back_when_idle():
    prompts = [tokens(seed, 200) for seed in range(24)]
    with fixture_server("llama", "--max-sequences=24", "--cache-idle=2") as server:
        first_pages = server.metrics()["pages"]
        together = [choice["token_ids"] for choice in server.complete(prompts)["choices"]]
        metrics = server.metrics()
        assert metrics["cache_resizes_total"] >= 2 and metrics["preemptions_total"] == 0
        eventually(lambda: server.metrics()["pages"] == first_pages)
        again = server.complete(prompts[-1])
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert again["choices"][0]["token_ids"] == together[-1]
