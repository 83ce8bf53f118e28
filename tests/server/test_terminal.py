"""The chat of `warpweft run`, on a pseudo-terminal."""

import json
import os
from contextlib import contextmanager

import pexpect
from scripted import write_model
from support import WARPWEFT


@contextmanager
def terminal(model, data):
    """Gives a function that types keys and Enter, and waits for some words."""
    environment = os.environ | {"WARPWEFT_DATA": str(data), "TERM": "xterm"}
    chat = pexpect.spawn(str(WARPWEFT), ["run", str(model), "--context=256"], 300, env=environment, encoding="utf-8")

    def enter(keys, answer):
        # The line editor turns on bracketed paste when it starts to read.
        chat.expect_exact("\x1b[?2004h")
        chat.send(f"{keys}\r")
        chat.expect_exact(answer)

    yield enter
    enter("/exit", pexpect.EOF)
    assert chat.wait() == 0


def test_commands_several_lines_history_and_a_full_context(tmp_path):
    model, saved = write_model(tmp_path, {"call": ["<think>Well.</think>", "Hello there."]}), tmp_path / "chat.json"
    with terminal(model, tmp_path / "data") as enter:
        enter("/help", "/retry")
        enter("/sytem x", "is not a command")
        enter("/system Be brief.", "is set")
        enter('"""one', "one")
        enter('two"""', "Hello there.")
        enter("/retry", "Hello there.")
        enter("/think off", "Reasoning is off")
        enter(f"/save {saved}", "Saved")
        enter("/think on", "Reasoning is on")
        enter("warp " * 300, "was not sent")
        enter("warp " * 100, "Hello there.")
        enter("weft " * 60, "no longer sees the 2 oldest turns")
        enter(f"/load {saved}", "Loaded")
    conversation = json.loads(saved.read_text())
    assert [turn["question"]["text"] for turn in conversation["turns"]] == ["one\ntwo"] * 2
    assert (conversation["style"]["system_prompt"], conversation["style"]["reasons"]) == ("Be brief.", False)

    with terminal(model, tmp_path / "data") as enter:
        enter("\x1b[A\x1b[A", 'Loaded "one"')
        enter("/system", "Be brief.")
