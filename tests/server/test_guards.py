"""Limits, access, clients that hang up, and signals."""

import json
import random
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import FIXTURES, Server, events, eventually, fixture_server

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": [1], "max_tokens": 100_000, "ignore_eos": True}


def test_hosts_origins_and_the_key():
    options = ["--api-key=secret", "--allow-host=llm.test", "--allow-origin=https://app.test"]
    key, page = {"Authorization": "Bearer secret"}, {"Origin": "https://app.test"}
    with fixture_server("llama", *options) as server:
        for headers, status in [
            ({}, 401),
            ({"Authorization": "Bearer secre"}, 401),
            (key, 200),
            ({"x-api-key": "secret"}, 200),
            ({**key, "Host": "localhost:1"}, 200),
            ({**key, "Host": "[::1]:1"}, 200),
            ({**key, "Host": "LLM.test"}, 200),
            ({**key, "Host": "localhost.other.test"}, 403),
            ({**key, "Origin": "https://app.test.other.test"}, 403),
            ({**key, "Origin": "null"}, 403),
            ({**key, **page}, 200),
        ]:
            response = server.send("GET", "/v1/models", headers=headers)
            assert response.status == status, headers
            assert response.getheader("Access-Control-Allow-Origin") == (
                headers.get("Origin") if status == 200 else None
            )
        asking = {**page, "Access-Control-Request-Headers": "x-new"}
        assert server.send("OPTIONS", COMPLETIONS, headers=asking).getheader("Access-Control-Allow-Headers") == "x-new"


def test_a_full_queue_is_refused_and_hanging_up_empties_it():
    with Server(FIXTURES / "llama", "--max-sequences=1", "--max-queue=16") as server:
        connections = [server.open("POST", COMPLETIONS, {**ENDLESS, "n": 8, "stream": it}) for it in [True, False]]
        eventually(lambda: server.metrics()["requests_waiting"] > 8)
        refusal = server.send("POST", COMPLETIONS, {**ENDLESS, "n": 12})
        assert (refusal.status, refusal.getheader("Retry-After")) == (429, "1")
        for connection in connections:
            connection.close()
        eventually(server.holds_nothing)
        assert server.metrics()["cancellations_total"] > 8
        assert len(server.complete([1], n=17)["choices"]) == 17


def test_a_waiting_stream_is_kept_alive():
    with Server(FIXTURES / "llama", "--max-sequences=1") as server:
        ahead = server.open("POST", COMPLETIONS, {**ENDLESS, "n": 200})
        eventually(lambda: server.metrics()["requests_waiting"] > 100)
        behind = server.open("POST", COMPLETIONS, {"prompt": [1], "stream": True})
        assert behind.getresponse().readline() == b": keep-alive\n"
        ahead.close()


def test_sigterm_lets_open_requests_finish():
    with fixture_server("llama") as server:
        half_request = socket.create_connection(("127.0.0.1", server.port))
        half_request.sendall(b"POST /v1/comp")
        connection = server.open("POST", COMPLETIONS, {**ENDLESS, "stream": True})
        response = connection.getresponse()
        server.process.terminate()
        assert len(events(response.read().decode())) == 256
        assert server.process.wait(60) == 0
        half_request.close()


def test_idle_connections_give_way_when_file_descriptors_run_out():
    with fixture_server("llama", launcher=["prlimit", "--nofile=64"]) as server:
        idle = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(80)]
        assert server.send("GET", "/health").status == 200
        assert idle[0].recv(1) == b""


def test_a_request_for_several_replies_has_a_limit_on_log_probabilities():
    with Server(FIXTURES / "llama", "--context=1024") as server:
        response = server.send("POST", COMPLETIONS, {**ENDLESS, "n": 200, "logprobs": 20})
        assert (response.status, json.loads(response.text)["error"]["param"]) == (400, "logprobs")


def test_2000_mixed_requests_leave_nothing_behind():
    def mixed(seed):
        rng = random.Random(seed)
        body = {"prompt": rng.choices(range(3), k=rng.randint(1, 12)), "max_tokens": rng.randint(0, 3)}
        kind = rng.randrange(5)
        if kind == 0:
            connection = server.open("POST", COMPLETIONS, {**body, "max_tokens": 200, "stream": True})
            connection.getresponse().readline()
            return connection.close()
        wrong = rng.choice(
            [{"prompt": [10**6]}, {"prompt": "a"}, {"prompt": []}, {"n": 0}, {"logprobs": 99}, {"stop": 1}]
        )
        sent, status = [
            (json.dumps(body)[: rng.randrange(20)] or "[" * 1000, 400),
            (json.dumps({**body, **wrong}), 400),
            (json.dumps({**body, "user": "a" * 200_000}), 413),
            ("\ufeff" + json.dumps({**body, "n": 2, "temperature": 1, "logprobs": 1}), 200),
        ][kind - 1]
        response = server.send("POST", COMPLETIONS, sent.encode())
        assert (response.status, "error" in json.loads(response.text)) == (status, status != 200), response.text

    def kilobytes_after(seeds):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(mixed, seeds))
        eventually(server.holds_nothing)
        return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])

    with fixture_server("nemotron-h-dense", "--max-body=100kB", "--max-sequences=4", "--snapshot-memory=1") as server:
        # Kernels are compiled when a step of their size first comes.
        for length in [1, 2, 4, 8, 16, 40]:
            server.ids([length] * length, temperature=1, logprobs=1)
        warm = kilobytes_after(range(500))
        assert kilobytes_after(range(500, 2000)) < warm + 10_000
