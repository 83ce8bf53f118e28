"""A one-layer Llama whose replies are known: its layer adds nothing, and its head maps each token to the next."""

import json
import os
import struct
import subprocess
from array import array
from pathlib import Path

from support import SMOLLM2, WARPWEFT

WIDTH = 64

# ChatML with Hermes-style calls. The prompt ends with a cue, which chooses the script.
TEMPLATE = """\
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{{ '<cue:' ~ (cue or ('answer' if messages | selectattr('role', 'eq', 'tool') | list else 'call')) ~ '>' }}
{%- endif %}"""


def smollm2_tokenizer():
    subprocess.run([WARPWEFT, "inspect", "--model", SMOLLM2], check=True, capture_output=True)
    home = Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"))
    repository = Path(os.environ.get("HF_HUB_CACHE", home / "hub")) / f"models--{SMOLLM2.replace('/', '--')}"
    return json.loads(next(repository.glob("snapshots/*/tokenizer.json")).read_text())


def write_model(folder, scripts):
    """After the cue NAME, the model writes the pieces of scripts[NAME], a token each. No two pieces may be equal."""
    tokenizer = smollm2_tokenizer()
    vocabulary = len(tokenizer["model"]["vocab"]) + WIDTH
    end = tokenizer["model"]["vocab"]["<|im_end|>"]
    embeddings, head = (array("f", bytes(4 * vocabulary * WIDTH)) for _ in range(2))
    # Each token of a script has an axis of its own. Any other token has axis 0, and the reply ends after it.
    embeddings[::WIDTH] = array("f", [1] * vocabulary)
    head[end * WIDTH] = 10
    axis = 0
    for cue, pieces in scripts.items():
        for index, content in enumerate([f"<cue:{cue}>", *pieces]):
            token, axis = vocabulary - WIDTH + axis, axis + 1
            flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
            tokenizer["added_tokens"].append({"id": token, "content": content, "special": index == 0, **flags})
            embeddings[token * WIDTH], embeddings[token * WIDTH + axis] = 0, 1
            head[(end if index == len(pieces) else token + 1) * WIDTH + axis] = 10

    layer = "model.layers.0"
    tensors = {"model.embed_tokens": ([vocabulary, WIDTH], embeddings), "lm_head": ([vocabulary, WIDTH], head)}
    for name in ["model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]:
        tensors[name] = [WIDTH], array("f", [1] * WIDTH)
    for name in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"{layer}.{name}_proj"] = [WIDTH, WIDTH], array("f", [0] * WIDTH * WIDTH)
    header, data = {}, bytearray()
    for name, (shape, values) in tensors.items():
        offsets = [len(data), len(data) + 4 * len(values)]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += values.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "vocab_size": vocabulary,
        "max_position_embeddings": 65536,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "eos_token_id": end,
    }
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def call(name, arguments):
    """The pieces of a script that reasons and then calls a tool."""
    opening = f'<tool_call>{{"name": "{name}", '
    return [f"<think>I need {name}.</think>", opening, f'"arguments": {json.dumps(arguments)}}}</tool_call>']
