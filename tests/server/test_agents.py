"""What coding agents rely on, against a model that recites a script."""

import json
import re
import socket

import anthropic
import openai
import pytest
from scripted import call, write_model
from support import Server, eventually

SCRIPTS = {
    "call": call("notes__find", {"query": "cats"}),
    "patch": call("patch", {"input": "*** Begin\n"}),
    "answer": ["<think>That will do.</think>", "There are three notes."],
    "unfinished": ['<tool_call>{"name": "notes__find", "arguments": {"query": "ca'],
    "ponder": ["<think>", *(f"Thought {number}. " for number in range(12)), "</think>", "A considered answer."],
}
FIND = {"name": "find", "parameters": {"type": "object", "properties": {"query": {"type": "string"}}}}
FUNCTIONS = [{"type": "function", "function": {**FIND, "name": "notes__find"}}]
CODEX_TOOLS = [
    {"type": "web_search"},
    {"type": "namespace", "name": "notes", "description": "", "tools": [{"type": "function", **FIND}]},
    {"type": "custom", "name": "patch"},
]
QUESTION = [{"role": "user", "content": "How many notes are there?"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("scripted"), SCRIPTS)
    with Server(model, "--context=1024", "--max-sequences=2", "--api-key=alice", "--api-key=bob") as server:
        yield server


def openai_client(server, key="alice"):
    # Strict validation fails if a response lacks a field that the SDK's types require.
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)


def anthropic_client(server):
    return anthropic.Anthropic(base_url=server.url, api_key="alice", max_retries=0, _strict_response_validation=True)


def cue(name, **more):
    return {"extra_body": {"chat_template_kwargs": {"cue": name}, **more}}


def test_namespaces_custom_tools_and_item_references(server):
    responses = openai_client(server).responses
    settings = {"model": "any", "tools": CODEX_TOOLS}
    with responses.stream(input=QUESTION, **settings) as stream:
        reasoning, found = stream.get_final_response().output
    assert (found.namespace, found.name, json.loads(found.arguments)) == ("notes", "find", {"query": "cats"})

    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    result = {"type": "function_call_output", "call_id": found.call_id, "output": [image]}
    whole = responses.create(input=[*QUESTION, reasoning.to_dict(), found.to_dict(), result], **settings)
    references = [{"type": "item_reference", "id": item.id} for item in [reasoning, found]]
    referring = responses.create(input=[*QUESTION, *references, result], **settings)
    assert whole.output_text == referring.output_text == "There are three notes."
    assert referring.usage.input_tokens_details.cached_tokens == whole.usage.input_tokens - 1
    with pytest.raises(openai.BadRequestError, match="names no recent output item"):
        openai_client(server, "bob").responses.create(input=[*QUESTION, *references, result], **settings)

    patch = responses.create(input=QUESTION, **settings, **cue("patch")).output[-1]
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", "*** Begin\n")


def test_an_unfinished_call_is_marked_and_accepted_back(server):
    client = openai_client(server)
    choice = client.chat.completions.create(
        model="any", messages=QUESTION, tools=FUNCTIONS, **cue("unfinished")
    ).choices[0]
    assert choice.finish_reason == "length"
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "unreadable"}
    again = client.chat.completions.create(model="any", messages=[*QUESTION, choice.message, result], tools=FUNCTIONS)
    assert again.choices[0].message.content == "There are three notes."

    events = list(
        client.responses.create(model="any", input=QUESTION, tools=CODEX_TOOLS, stream=True, **cue("unfinished"))
    )
    assert [(event.type, event.item.status) for event in events[-2:-1]] == [("response.output_item.done", "incomplete")]
    assert events[-1].type == "response.incomplete"


def test_reasoning_has_a_signature_and_a_budget(server):
    messages = anthropic_client(server).messages
    settings = {"model": "any", "messages": QUESTION, "max_tokens": 40, **cue("ponder")}
    with messages.stream(**settings) as stream:
        thinking, text = stream.get_final_message().content
    assert thinking.signature
    assert (thinking.thinking.count("Thought"), text.text) == (12, "A considered answer.")
    thinking, text = messages.create(**settings, thinking={"type": "enabled", "budget_tokens": 4}).content
    assert 2 <= thinking.thinking.count("Thought") <= 4
    assert text.text == "A considered answer."


def test_the_cache_is_shared_only_under_one_key_and_salt(server):
    def cached(key="alice", **more):
        messages = [{"role": "user", "content": "My secret is " + "long " * 80}]
        reply = openai_client(server, key).chat.completions.create(model="any", messages=messages, extra_body=more)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(cache_prompt=False), cached()] == [0, 0]
    assert cached() >= 64
    assert [cached(cache_prompt=False), cached("bob"), cached(cache_salt="other")] == [0, 0, 0]
    assert cached(cache_salt="other") >= 64


def test_models_validate_in_both_sdks(server):
    [model] = openai_client(server).models.list()
    assert [it.display_name for it in anthropic_client(server).models.list()] == [model.id]


def test_each_request_gets_one_line_without_its_text(server):
    earlier = len(server.log_text())
    key = {"x-api-key": "bob"}
    secret = [{"role": "user", "content": "swordfish"}]
    for body in [{"messages": secret, "stream": True}, {"messages": ["swordfish"]}]:
        server.send("POST", "/v1/chat/completions?key=swordfish", body, key)
    eventually(lambda: server.log_text()[earlier:].count("\n") >= 2)
    answered, refused = sorted(server.log_text()[earlier:].splitlines(), key=lambda line: " 400 " in line)
    assert re.search(
        r"POST /v1/chat/completions 200 .* prompt tokens \(0 cached\), 4 generated at \S+ tokens/s", answered
    )
    assert re.search(r"POST /v1/chat/completions 400 .*`messages\[0\]` must be an object", refused)
    assert "swordfish" not in server.log_text()


def test_silent_connections_are_closed(server):
    silent, half = (socket.create_connection(("127.0.0.1", server.port), timeout=600) for _ in range(2))
    half.sendall(b"POST /v1/comp")
    for connection in [silent, half]:
        with connection:
            assert b" 200 " not in connection.recv(1000)
