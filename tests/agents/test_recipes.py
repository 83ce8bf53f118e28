"""The recipes of docs/agents.md, with the real clients, against a model that calls one tool and then answers."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from scripted import call, write_model
from support import Server

HERE = Path(__file__).parent
ANSWER = "The tool has answered."


@pytest.fixture
def project(tmp_path):
    for name in ["home", "model", "project"]:
        (tmp_path / name).mkdir()
    (tmp_path / "project/note.txt").write_text("The password is swordfish.\n")
    return tmp_path / "project"


def serve(project, tool, arguments):
    scripts = {"call": call(tool, arguments), "answer": ["<think>That will do.</think>", ANSWER]}
    return Server(write_model(project.with_name("model"), scripts), "--context=65536", "--max-sequences=2")


def run(project, command, **variables):
    """Runs a client with nothing of this machine's environment but PATH."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(project.with_name("home")), **variables}
    result = subprocess.run(
        command, cwd=project, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def requests(server):
    """The prompt tokens and cached tokens of each request for a reply, none of which may have been refused."""
    log = server.log_text()
    print(log)
    assert not re.search(r"POST \S+ [45]\d\d ", log)
    return [(int(prompt), int(cached)) for prompt, cached in re.findall(r"(\d+) prompt tokens \((\d+) cached\)", log)]


def test_codex(project):
    with serve(project, "exec_command", {"cmd": "cat note.txt"}) as server:
        config = project.with_name("home") / ".codex/config.toml"
        config.parent.mkdir()
        config.write_text(
            'model = "local"\nmodel_provider = "warpweft"\nmodel_context_window = 65536\n'
            "check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures.plugins = false\n\n"
            f'[model_providers.warpweft]\nname = "warpweft"\nbase_url = "{server.url}/v1"\nwire_api = "responses"\n'
        )
        codex = [HERE / "node_modules/.bin/codex", "exec", "--skip-git-repo-check", "--json"]
        output = run(project, [*codex, "What does the note say?"])
        assert "swordfish" in output
        assert ANSWER in output
        assert ANSWER in run(project, [*codex, "resume", "--last", "Thanks."])
        first, second, third = requests(server)
    assert second[1] >= first[0] - 32
    assert third[1] >= second[0] - 32


def test_claude_code(project):
    with serve(project, "Read", {"file_path": str(project / "note.txt")}) as server:
        variables = {
            "ANTHROPIC_BASE_URL": server.url,
            "ANTHROPIC_AUTH_TOKEN": "none",
            "ANTHROPIC_MODEL": "local",
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "65536",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        claude = ["node", HERE / "node_modules/@anthropic-ai/claude-code/cli-wrapper.cjs", "--print"]
        claude += ["--output-format=stream-json", "--verbose"]
        output = run(project, [*claude, "What does the note say?"], **variables)
        assert "swordfish" in output
        assert json.loads(output.splitlines()[-1])["result"] == ANSWER
        assert ANSWER in run(project, [*claude, "--continue", "Thanks."], **variables)
        earlier = len(requests(server))
        assert ANSWER in run(project, [*claude, "Please read the note aloud."], **variables)
        prompt, cached = requests(server)[earlier]
    assert cached > 0.8 * prompt


def test_the_vercel_ai_sdk(project):
    with serve(project, "forecast", {"city": "Oslo"}) as server:
        run(project, ["node", HERE / "vercel.js", server.url])
        assert len(requests(server)) == 18
