"""Writes the references of the embedding tests with sentence-transformers: tiny random models, and released ones.

Run it from the repository's root, with `sentence-transformers` installed.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import Tokenizer, models, pre_tokenizers, processors

FOLDER = Path(__file__).parent
WORDS = ["<s>", "<pad>", "</s>", "<unk>", "warp", "weft", "loom", "thread", "cloth", "shuttle"]
WORDS += ["a", "the", "is", "of", "on", "find"]
SHAPE = {"vocab_size": len(WORDS), "hidden_size": 40, "intermediate_size": 72, "num_hidden_layers": 2}
RELEASED_EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
RELEASED_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
RELEASED_TEXTS = [
    "How many people live in Berlin?",
    "",
    "  Berlin had 3,520,031 registered inhabitants, in an area of 891.82 km\u00b2.\r\n",
    "\u7e54\u6a5f\u306f\u5e03\u3092\u7e54\u308b\u3002 Caf\u00e9 "
    + "\u0928\u092e\u0938\u094d\u0924\u0947 \U0001f9f5 [SEP] </s>",
    "The warp is held in tension, and the weft is drawn over and under it. " * 40,
]


def random_text(length: int) -> str:
    return " ".join(WORDS[index] for index in torch.randint(4, len(WORDS), (length,)).tolist())


def save(folder: Path, model: transformers.PreTrainedModel, single: str, pair: str, files: dict[str, Any]) -> None:
    """Saves a model with lively random weights, a tokenizer of whole words, and these JSON files."""
    shutil.rmtree(folder, ignore_errors=True)
    for name, parameter in model.named_parameters():
        is_gain = "norm" in name.lower() and name.endswith("weight")
        parameter.data = (torch.randn_like(parameter) * 0.2 + is_gain).bfloat16().float()
    model.bfloat16().save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, [("<s>", 0), ("</s>", 2)])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    inputs = ["input_ids", "attention_mask"] + (["token_type_ids"] if ":1" in pair else [])
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs}
    config |= {"pad_token": "<pad>", "sep_token": "</s>"}
    for name, contents in {"tokenizer_config.json": config, **files}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(contents) + "\n")


def modules(*names: str) -> list[dict[str, Any]]:
    return [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{name}" if index else "",
            "type": f"sentence_transformers.models.{name}",
        }
        for index, name in enumerate(names)
    ]


def embeddings(model: str, texts: list[str], prompt_name: str | None = None) -> dict[str, Any]:
    embedder = SentenceTransformer(model, model_kwargs={"dtype": torch.float32})
    vectors = embedder.encode(texts, prompt_name=prompt_name, batch_size=1).tolist()
    return {"texts": texts, "prompt_name": prompt_name, "results": [[round(x, 6) for x in row] for row in vectors]}


def scores(model: str, query: str, texts: list[str]) -> dict[str, Any]:
    reranker = CrossEncoder(model, model_kwargs={"dtype": torch.float32})
    found = reranker.predict([(query, text) for text in texts], batch_size=1).tolist()
    return {"query": query, "texts": texts, "results": [[round(score, 6)] for score in found]}


def make_fixtures() -> dict[str, Any]:
    heads = {"num_attention_heads": 2, "pad_token_id": 1}
    bert_frame = ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1")
    roberta_frame = ("<s> $A </s>", "<s> $A </s> </s> $B </s>")
    short = [random_text(length) for length in (5, 0, 1, 40, 150)] + ["warp <pad> weft"]
    # These need two steps and three.
    texts = [*short, random_text(513), random_text(1300)]
    references = {}

    config = transformers.BertConfig(**SHAPE, **heads, max_position_embeddings=128)
    mean = {"word_embedding_dimension": 40, "pooling_mode_mean_tokens": True}
    save(FOLDER / "bert", transformers.BertModel(config), *bert_frame, {
        "modules.json": modules("Transformer", "Pooling", "Normalize"),
        "1_Pooling/config.json": mean | {"include_prompt": False},
        "sentence_bert_config.json": {"max_seq_length": 100, "do_lower_case": True},
        "config_sentence_transformers.json": {"prompts": {"query": "find the "}},
    })  # fmt: skip
    references["bert"] = embeddings(str(FOLDER / "bert"), [*short, "WARP Weft"], "query")

    config = transformers.XLMRobertaConfig(**SHAPE, **heads, max_position_embeddings=1102, type_vocab_size=1)
    save(FOLDER / "xlm-roberta", transformers.XLMRobertaModel(config), *roberta_frame, {
        "modules.json": modules("Transformer", "Pooling"),
        "1_Pooling/config.json": {"embedding_dimension": 40, "pooling_mode": "cls"},
        "sentence_bert_config.json": {"max_seq_length": 1100},
    })  # fmt: skip
    references["xlm-roberta"] = embeddings(str(FOLDER / "xlm-roberta"), texts)

    config = transformers.Qwen3Config(
        **SHAPE, **heads, num_key_value_heads=1, head_dim=32, max_position_embeddings=1200
    )
    save(FOLDER / "qwen3", transformers.Qwen3Model(config), "$A </s>", "$A $B </s>", {
        "modules.json": modules("Transformer", "Pooling", "Normalize"),
        "1_Pooling/config.json": mean | {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False},
        "config_sentence_transformers.json": {"prompts": {"query": "find a "}, "default_prompt_name": "query"},
    })  # fmt: skip
    references["qwen3"] = embeddings(str(FOLDER / "qwen3"), texts)

    config = transformers.BertConfig(**SHAPE, **heads, max_position_embeddings=64, num_labels=1)
    save(FOLDER / "bert-reranker", transformers.BertForSequenceClassification(config), *bert_frame, {})
    references["bert-reranker"] = scores(str(FOLDER / "bert-reranker"), random_text(35), short)

    config = transformers.XLMRobertaConfig(**SHAPE, **heads, max_position_embeddings=202, num_labels=1)
    model = transformers.XLMRobertaForSequenceClassification(config)
    save(FOLDER / "xlm-roberta-reranker", model, *roberta_frame, {})
    references["xlm-roberta-reranker"] = scores(str(FOLDER / "xlm-roberta-reranker"), random_text(7), short)
    return references


def write(name: str, references: dict[str, Any]) -> None:
    lines = [f"{json.dumps(model)}: {json.dumps(case, separators=(',', ':'))}" for model, case in references.items()]
    (FOLDER / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    torch.manual_seed(0)
    write("fixtures.json", make_fixtures())
    released = {model: embeddings(model, RELEASED_TEXTS) for model in RELEASED_EMBEDDERS}
    released[RELEASED_RERANKER] = scores(RELEASED_RERANKER, RELEASED_TEXTS[0], RELEASED_TEXTS[2:])
    write("releases.json", released)


if __name__ == "__main__":
    main()
