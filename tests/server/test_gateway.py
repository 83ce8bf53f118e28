"""Replicas behind the smg gateway."""

import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import openai
from support import SMOLLM2, Server, eventually


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_a_chat_goes_on_when_one_of_two_replicas_is_killed(smollm2):
    port = free_port()
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    chat = {"model": SMOLLM2, "messages": messages, "temperature": 0, "max_tokens": 2}

    def reply():
        chunks = client.chat.completions.create(**chat, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    def both_have_answered():
        with suppress(openai.APIError):
            assert reply() == "The capital"
        return second.metrics()["generated_tokens_total"] and smollm2.metrics()["generated_tokens_total"] > earlier

    with Server(SMOLLM2, "--context=256") as second:
        earlier = smollm2.metrics()["generated_tokens_total"]
        command = [Path(sys.executable).with_name("smg"), "launch", "--worker-urls", smollm2.url, second.url]
        command += ["--host", "127.0.0.1", "--port", str(port), "--policy", "round_robin"]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        gateway = subprocess.Popen(command)
        try:
            eventually(both_have_answered, 200)
            second.process.kill()
            assert [reply() for _ in range(4)] == ["The capital"] * 4
        finally:
            gateway.kill()
