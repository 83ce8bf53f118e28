"""A draft changes no reply."""

from concurrent.futures import ThreadPoolExecutor

from support import SMOLLM2, Server, fixture_server, tokens


def test_in_a_batch_and_after_a_cached_prefix():
    # With few tokens to choose from, even a random head is right now and then.
    settings = {"max_tokens": 24, "logit_bias": {"5": 100, "70": 100, "201": 100}}

    def replies(server):
        with ThreadPoolExecutor(3) as pool:
            first = list(pool.map(lambda seed: server.ids(tokens(seed, 20), **settings), range(3)))
        again = server.complete(tokens(0, 20) + first[0] + [9], **settings)
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 43
        return [*first, again["choices"][0]["token_ids"]]

    with fixture_server("nemotron-h-latent-mtp") as server:
        expected = replies(server)
    with fixture_server("nemotron-h-latent-mtp", "--draft=mtp") as server:
        assert replies(server) == expected
        assert 0 < server.metrics()["accepted_tokens_total"] < server.metrics()["drafted_tokens_total"]


def test_a_stop_string_cuts_a_round_short_and_a_schema_binds_every_proposal():
    with Server(SMOLLM2, "--context=256", "--draft=ngram") as server:
        choice = server.complete("a b c d e f a b c d e f a b", stop=" e", max_tokens=12)["choices"][0]
        assert (choice["text"], choice["finish_reason"]) == (" c d", "stop")
        accepted = server.metrics()["accepted_tokens_total"]

        wanted = "one two three four, one two three five"
        schema = {"type": "json_schema", "json_schema": {"name": "text", "schema": {"const": wanted}}}
        body = {"messages": [{"role": "user", "content": f'Say "{wanted}"'}], "response_format": schema}
        assert server.post("/v1/chat/completions", body)["choices"][0]["message"]["content"] == f'"{wanted}"'
        assert 0 < accepted < server.metrics()["accepted_tokens_total"]
