#!/usr/bin/env python3
"""Loads a running server on loopback as agents and chat users do, and reports its throughput and latency.

Each client sends its requests one after another to /v1/completions: random token ids of a random length, streamed,
sampled at temperature 0.7 and top-p 0.95, with the end token ignored. The vocabulary must have 30,000 tokens.
"""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from itertools import pairwise

TOKEN_IDS = range(1000, 30000)


@dataclass
class Reply:
    first_token_seconds: float
    gap_seconds: list[float]  # between the later chunks
    tokens: int


def percentile_ms(seconds: list[float], share: float) -> float | None:
    if not seconds:
        return None
    return round(1e3 * sorted(seconds)[min(len(seconds) - 1, int(share * len(seconds)))], 1)


def request(connection: HTTPConnection, prompt: list[int], max_tokens: int) -> Reply:
    body = {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0.7,
        "top_p": 0.95,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        "return_token_ids": True,
    }
    start = time.perf_counter()
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        raise SystemExit(f"{response.status}: {response.read().decode()}")
    times, tokens = [], 0
    for line in response:
        if not line.startswith(b"data: {"):
            continue
        chunk = json.loads(line.removeprefix(b"data: "))
        if "error" in chunk:
            raise SystemExit(f"the stream failed: {chunk['error']}")
        if chunk.get("choices"):
            times.append(time.perf_counter())
        if chunk.get("usage"):
            tokens = chunk["usage"]["completion_tokens"]
    return Reply(times[0] - start, [later - earlier for earlier, later in pairwise(times)], tokens)


def run_client(args: argparse.Namespace, seed: str) -> list[Reply]:
    rng = random.Random(seed)

    def around(size: int) -> int:
        return rng.randint(max(1, size // 2), size * 3 // 2)

    replies = []
    with closing(HTTPConnection("127.0.0.1", args.port, timeout=args.timeout)) as connection:
        for _ in range(args.requests):
            prompt = [rng.choice(TOKEN_IDS) for _ in range(around(args.prompt))]
            replies.append(request(connection, prompt, around(args.generate)))
    return replies


def measure(args: argparse.Namespace, clients: int) -> dict[str, float | None]:
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(run_client, args, f"{clients} {number}") for number in range(clients)]
        replies = [reply for client in running for reply in client.result()]
    seconds = time.perf_counter() - start
    firsts = [reply.first_token_seconds for reply in replies]
    gaps = [gap for reply in replies for gap in reply.gap_seconds]
    return {
        "clients": clients,
        "output_tps": round(sum(reply.tokens for reply in replies) / seconds),
        "first_token_ms_p50": percentile_ms(firsts, 0.5),
        "first_token_ms_p99": percentile_ms(firsts, 0.99),
        "gap_ms_p50": percentile_ms(gaps, 0.5),
        "gap_ms_p99": percentile_ms(gaps, 0.99),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("clients", type=int, nargs="+", help="how many at once; each gives one line of JSON")
    parser.add_argument("--prompt", type=int, default=512, help="mean tokens in a prompt (default: %(default)s)")
    parser.add_argument("--generate", type=int, default=256, help="mean tokens in a reply (default: %(default)s)")
    parser.add_argument("--requests", type=int, default=2, help="requests of each client (default: %(default)s)")
    parser.add_argument("--timeout", type=float, default=120, help="seconds of silence (default: %(default)s)")
    args = parser.parse_args()
    for clients in args.clients:
        print(json.dumps(measure(args, clients)), flush=True)


if __name__ == "__main__":
    main()
