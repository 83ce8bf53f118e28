"""Starts `warpweft serve` on a free loopback port, and talks to it."""

import http.client
import json
import os
import random
import re
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
WARPWEFT = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug/warpweft"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = ["llama", "zaya-native", "nemotron-h-moe", "glm5-base", "sarvam-moe", "ricursive-ripple"]


def tokens(seed, count):
    return random.Random(seed).choices(range(200), k=count)


def eventually(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


class Client:
    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    def open(self, method, path, body=None, headers=None):
        """The connection, once the request has been sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        return connection

    def send(self, method, path, body=None, headers=None):
        connection = self.open(method, path, body, headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def complete(self, prompt, **settings):
        defaults = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
        return self.post("/v1/completions", {"prompt": prompt, **defaults, **settings})

    def post(self, path, body):
        response = self.send("POST", path, body)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def ids(self, prompt, **settings):
        return self.complete(prompt, **settings)["choices"][0]["token_ids"]


class Server(Client):
    def __init__(self, model, *options, launcher=(), variables=None):
        self.log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        command = [*launcher, WARPWEFT, "serve", "--port=0", *(["--model", model] if model else []), *options]
        # A real model's kernels take longer to run than to compile.
        unset = ["WARPWEFT_QUICK_COMPILE", "GALLIVM_PERF"] if model == SMOLLM2 else []
        environment = {name: value for name, value in os.environ.items() if name not in unset} | (variables or {})
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=self.log, env=environment)
        super().__init__(int(eventually(lambda: re.search(r"listening on \S+:(\d+)", self.stderr()))[1]))
        eventually(lambda: self.stderr() and self.send("GET", "/health").status == 200)

    def log_text(self):
        return Path(self.log.name).read_text()

    def stderr(self):
        text = self.log_text()
        assert self.process.poll() is None, text
        return text

    def metrics(self, model=None):
        """Each metric of one model, or its sum over all of them."""
        sums = Counter()
        for name, labels, value in re.findall(
            r"^warpweft_(\w+)(.*) (\S+)$", self.send("GET", "/metrics").text, re.MULTILINE
        ):
            if model is None or f'model="{model}"' in labels:
                sums[name] += float(value)
        return dict(sums)

    def holds_nothing(self):
        metrics = self.metrics()
        return not any(metrics[key] for key in ["requests_running", "requests_waiting", "pages_in_use", "slots_in_use"])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        assert "panicked" not in self.log_text()


def fixture_server(name, *options, launcher=()):
    return Server(FIXTURES / name, "--precision=exact", "--context=256", *options, launcher=launcher)


def events(text):
    """The JSON of a stream's events."""
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
