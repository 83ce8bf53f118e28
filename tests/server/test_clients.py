"""The official clients, against a real model."""

import json
import subprocess
from pathlib import Path

import anthropic
import jsonschema
import openai
import pytest
from support import SMOLLM2

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CHAT = {"model": SMOLLM2, "messages": QUESTION, "temperature": 0, "max_completion_tokens": 12}
MESSAGE = {"model": "any", "messages": QUESTION, "max_tokens": 12, "extra_body": {"temperature": 0}}
ANSWER = "The capital of France is Paris."
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "rank": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "rank"],
    "additionalProperties": False,
}
FUNCTION = {"name": "visit", "description": "Go there", "parameters": SCHEMA}


@pytest.fixture
def client(smollm2):
    return openai.OpenAI(base_url=f"{smollm2.url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def claude(smollm2):
    return anthropic.Anthropic(base_url=smollm2.url, api_key="none", max_retries=0, timeout=600)


def test_a_stream_adds_up_to_the_whole_reply(client):
    whole = client.chat.completions.create(**CHAT, logprobs=True, top_logprobs=2)
    choice, usage = whole.choices[0], whole.usage
    assert (choice.message.content, choice.finish_reason) == (ANSWER, "stop")
    assert b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode() == ANSWER
    assert all(token.top_logprobs[0].logprob == token.logprob < 0 for token in choice.logprobs.content)
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (37, 8, 45)

    *chunks, last = client.chat.completions.create(**CHAT, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert {chunk.id for chunk in chunks} == {last.id}
    assert (last.choices, last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == ([], 45, 36)


def test_limits_stop_strings_seeds_and_biases(client):
    def replies(**changes):
        choices = client.chat.completions.create(**{**CHAT, **changes}).choices
        return [(choice.message.content, choice.finish_reason) for choice in choices]

    assert replies(max_completion_tokens=2) == [("The capital", "length")]
    assert replies(stop=["l of F"]) == [("The capita", "stop")]
    assert replies(max_completion_tokens=2, logit_bias={"17": 100}) == [("!!", "length")]
    hot = {"temperature": 2, "max_completion_tokens": 3, "n": 2, "seed": -7}
    first, second = replies(**hot)
    assert first != second
    assert replies(**hot) == [first, second]


def test_errors(client, claude):
    for changes, param, code in [
        ({"messages": [{"role": "user", "content": "word " * 2000}]}, None, "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "word " * 1_000_000}]}, None, "context_length_exceeded"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", None),
        ({"modalities": ["audio"]}, "modalities", None),
        ({"extra_body": {"mirostat": 2}}, "mirostat", None),
        ({"top_p": 1.5}, None, None),
        ({"tool_choice": "required"}, "tool_choice", None),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "text"}}}}, "schema", None),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            client.chat.completions.create(**{**CHAT, **changes}, stream=True)
        assert (refusal.value.type, refusal.value.param, refusal.value.code) == ("invalid_request_error", param, code)
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(model=SMOLLM2, input="a", previous_response_id="resp_1")
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    assert [model.id for model in client.models.list()] == [client.models.retrieve(SMOLLM2).id] == [SMOLLM2]
    with pytest.raises(anthropic.BadRequestError, match="image") as refusal:
        claude.messages.create(**{**MESSAGE, "messages": [{"role": "user", "content": [{"type": "image"}]}]})
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_a_schema_is_followed(client):
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA, "strict": True}}
    settings = {**CHAT, "max_completion_tokens": 60, "temperature": 1.5, "seed": 1, "n": 2}
    for choice in client.chat.completions.create(**settings, response_format=shape).choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
        assert choice.finish_reason == "stop"


def test_a_forced_call_in_each_api(client, claude):
    settings = {**CHAT, "max_completion_tokens": 80, "tools": [{"type": "function", "function": FUNCTION}]}
    with client.chat.completions.stream(**settings, tool_choice="required", parallel_tool_calls=False) as stream:
        choice = stream.get_final_completion().choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "visit")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)

    tools = {"tools": [{"type": "function", **FUNCTION}], "tool_choice": {"type": "function", "name": "visit"}}
    with client.responses.stream(model=SMOLLM2, input=QUESTION, temperature=0, **tools) as stream:
        [item] = stream.get_final_response().output
    assert (item.type, item.name) == ("function_call", "visit")
    jsonschema.validate(json.loads(item.arguments), SCHEMA)

    tools = [{"name": "visit", "description": "Go there", "input_schema": SCHEMA}]
    settings = {**MESSAGE, "max_tokens": 80, "tools": tools}
    with claude.messages.stream(**settings, tool_choice={"type": "tool", "name": "visit"}) as stream:
        message = stream.get_final_message()
    [block] = message.content
    assert (message.stop_reason, block.name) == ("tool_use", "visit")
    jsonschema.validate(block.input, SCHEMA)

    result = {"type": "tool_result", "tool_use_id": block.id, "content": "Done."}
    turns = [*QUESTION, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    usage = claude.messages.create(**{**settings, "messages": turns, "max_tokens": 1}).usage
    # The template writes the call otherwise than the model did, so the match ends with the earlier prompt.
    assert usage.cache_read_input_tokens >= message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_responses(client):
    settings = {"model": SMOLLM2, "input": QUESTION[0]["content"], "temperature": 0}
    with client.responses.stream(**settings) as stream:
        events = list(stream)
        response = stream.get_final_response()
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == ANSWER
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (response.output_text, response.status, response.usage.total_tokens) == (ANSWER, "completed", 45)
    cut = client.responses.create(**settings, max_output_tokens=2)
    assert (cut.output_text, cut.incomplete_details.reason) == ("The capital", "max_output_tokens")


def test_messages(claude):
    with claude.messages.stream(**MESSAGE) as stream:
        assert "".join(stream.text_stream) == ANSWER
        message = stream.get_final_message()
    usage = message.usage
    assert (message.stop_reason, usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens) == (
        "end_turn",
        37,
        8,
    )
    stopped = claude.messages.create(**MESSAGE, stop_sequences=[" of"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "The capital",
        "stop_sequence",
        " of",
    )
    assert claude.messages.count_tokens(model="any", messages=QUESTION).input_tokens == 37


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_prompts_are_scored(client):
    prompts = ["The sky is blue", "The sky is 歪"]
    choices = client.completions.create(model=SMOLLM2, prompt=prompts, max_tokens=0, echo=True, logprobs=1).choices
    assert [choice.text for choice in choices] == prompts
    likely, unlikely = (choice.logprobs for choice in choices)
    assert (likely.tokens, likely.text_offset) == (["The", " sky", " is", " blue"], [0, 3, 7, 10])
    assert likely.token_logprobs[0] is likely.top_logprobs[0] is None
    assert sum(unlikely.token_logprobs[1:]) < sum(likely.token_logprobs[1:]) < 0


def test_the_javascript_client(smollm2):
    subprocess.run(["node", Path(__file__).with_name("client.js"), smollm2.url], check=True)
