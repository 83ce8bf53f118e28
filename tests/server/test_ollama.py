"""Ollama's own client, and LangChain on top of it, against one server with a chat model and an embedding model."""

import json

import ollama
import openai
import pytest
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings
from scripted import call, write_model
from support import ROOT, SMOLLM2, Server

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SCRIPTS = {"call": call("find", {"query": "cats"}), "answer": ["<think>That will do.</think>", "There are", " three."]}
QUESTION = [{"role": "user", "content": "How many notes are there?"}]
RERANKER = json.loads((ROOT / "tests/embedding/fixtures.json").read_text())["bert-reranker"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    config = folder / "serve.toml"
    config.write_text(f"""
        gpu-memory = "4GB"
        context = 512
        [models.scripted]
        model = '{write_model(folder, SCRIPTS)}'
        [models.chat]
        model = "{SMOLLM2}"
        temperature = 0
        [models.embed]
        model = "{MINILM}"
        [models.rerank]
        model = '{ROOT / "tests/embedding/bert-reranker"}'
        precision = "exact"
    """)
    with Server(None, f"--config={config}") as server:
        yield server


@pytest.fixture
def client(server):
    return ollama.Client(server.url)


def find(query: str) -> int:
    """Counts the notes about something."""
    return len(query)


def test_it_lists_shows_loads_and_unloads(client):
    assert sorted(model.model for model in client.list().models) == ["chat", "embed", "rerank", "scripted"]
    assert {"completion", "tools", "thinking"} <= set(client.show("scripted").capabilities)
    assert client.generate("scripted:latest").done_reason == "load"
    assert "scripted" in [model.model for model in client.ps().models]
    assert client.generate("scripted", keep_alive=0).done_reason == "unload"
    assert "scripted" not in [model.model for model in client.ps().models]


def test_it_calls_a_tool_and_streams_the_answer(client):
    asked = client.chat("scripted", QUESTION, tools=[find], think=True).message
    [function] = [call.function for call in asked.tool_calls]
    assert (asked.thinking, function.name, function.arguments) == ("I need find.", "find", {"query": "cats"})

    messages = [*QUESTION, asked, {"role": "tool", "tool_name": "find", "content": "3"}]
    parts = list(client.chat("scripted", messages, tools=[find], stream=True))
    assert [part.message.content for part in parts if part.message.content] == ["There are", " three."]
    assert (parts[-1].done, parts[-1].done_reason, parts[-1].eval_count) == (True, "stop", 4)


def test_format_and_options_are_obeyed(client):
    schema = {"type": "object", "properties": {"ok": {"const": True}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    assert json.loads(client.generate("chat", "Is it?", format=schema).response) == {"ok": True}
    reply = client.chat("chat", QUESTION, options={"num_predict": 2, "seed": 1})
    assert (reply.eval_count, reply.done_reason) == (2, "length")


def test_both_apis_give_the_same_embeddings_and_cut_only_when_asked(server, client):
    texts = ["A loom weaves cloth.", "Warp and weft."]
    vectors = client.embed("embed", texts).embeddings
    data = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-").embeddings.create(model="embed", input=texts).data
    assert [len(vector) for vector in vectors] == [384, 384]
    for vector, item in zip(vectors, data, strict=True):
        assert vector == pytest.approx(item.embedding, abs=1e-6)
    with pytest.raises(ollama.ResponseError, match="too long"):
        client.embed("embed", "warp " * 300)


def test_documents_are_reranked(server):
    body = {"model": "rerank", "query": RERANKER["query"], "documents": RERANKER["texts"]}
    assert server.send("POST", "/v1/rerank", body).status == 400
    results = server.post("/v1/rerank", {**body, "truncate": True})["results"]
    scores = [result["relevance_score"] for result in results]
    assert scores == sorted(scores, reverse=True)
    assert scores == pytest.approx([RERANKER["results"][result["index"]][0] for result in results], abs=1e-4)


def test_a_client_can_name_only_what_is_offered(server, client):
    for name in ["HuggingFaceTB/SmolLM2-360M-Instruct", str(ROOT / "tests/fixtures/llama"), "../chat"]:
        with pytest.raises(ollama.ResponseError) as refusal:
            client.chat(name, QUESTION)
        assert refusal.value.status_code == 404
    for change in [client.pull, client.delete]:
        with pytest.raises(ollama.ResponseError):
            change("chat")
    with pytest.raises(ollama.ResponseError, match="embed"):
        client.chat("embed", QUESTION)


def test_langchain_answers_from_a_note_that_it_has_embedded(server):
    notes = ["The boiler was serviced in March.", "Our cat is called Juniper.", "Taxes are due on Friday."]
    store = InMemoryVectorStore.from_texts(notes, OllamaEmbeddings(model="embed", base_url=server.url))
    note = store.as_retriever(search_kwargs={"k": 1}) | (lambda found: found[0].page_content)
    prompt = ChatPromptTemplate([("system", "{note}"), ("user", "{question}")])
    model = ChatOllama(model="chat", base_url=server.url, num_predict=12)
    chain = {"note": note, "question": str} | prompt | model | StrOutputParser()
    assert "Juniper" in chain.invoke("What is our cat's name?")
