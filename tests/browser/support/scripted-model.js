// A tiny Llama whose replies are known: its layer adds nothing, and its head maps each token to the next of a script.

import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { encodeHeader } from "./checkpoints.js";
import { scratchFolder } from "./chromium.js";

export const MARKUP = '<img src=x onerror="document.title=1">';
export const CODE = "def twice(x):\n    return 2 * x";

/** By a word in the last message. A script that does not end repeats its last two tokens. */
const SCRIPTS = {
  markup: [MARKUP, " [link](javascript:alert(1))", " ![image](http://127.0.0.1:1/secret)", "</s>"],
  think: ["<think>", "Let me see.", "</think>", "It is **so**:\n\n", "```python\n", CODE, "\n```", "</s>"],
  forever: ["again ", "and "],
  weather: ["<tool_call>", '{"name": "forecast", "arguments": {"city": ', '"Oslo"}}', "</tool_call>", "</s>"],
  endless: ["```js\n", "let a;\n", "let b;\n"],
  wide: [`# ${"Long".repeat(40)}`, "</s>"],
  "": ["Hello", " there.", "</s>"],
};

/** The vocabulary's size too, so that each token has an axis. */
const WIDTH = 64;

/** Every word of a prompt is one token. */
export function scriptedModel() {
  const start = (/** @type {string} */ cue) => `<start-${cue}>`;
  const tokens = [...new Set(["?", ...Object.entries(SCRIPTS).flatMap(([cue, script]) => [start(cue), ...script])])];
  const head = new Float32Array(WIDTH * WIDTH);
  for (const [cue, script] of Object.entries(SCRIPTS)) {
    const chain = [start(cue), ...script, ...(script.includes("</s>") ? [] : [script[script.length - 2]])];
    chain.slice(1).forEach((next, index) => (head[tokens.indexOf(next) * WIDTH + tokens.indexOf(chain[index])] = 10));
  }
  const branches = Object.keys(SCRIPTS).map((cue) => `if '${cue}' in messages[-1].content %}${start(cue)}`);
  const special = { single_word: false, lstrip: false, rstrip: false, normalized: false, special: true };
  const files = {
    "config.json": JSON.stringify({
      architectures: ["LlamaForCausalLM"],
      model_type: "llama",
      ...{ hidden_size: WIDTH, intermediate_size: WIDTH, vocab_size: WIDTH, max_position_embeddings: 1 << 16 },
      ...{ num_hidden_layers: 1, num_attention_heads: 1, tie_word_embeddings: false, rms_norm_eps: 1e-6 },
      eos_token_id: tokens.indexOf("</s>"),
    }),
    "tokenizer.json": JSON.stringify({
      added_tokens: Object.keys(SCRIPTS).map((cue) => ({
        id: tokens.indexOf(start(cue)),
        content: start(cue),
        ...special,
      })),
      pre_tokenizer: { type: "WhitespaceSplit" },
      decoder: { type: "Fuse" },
      model: { type: "WordLevel", unk_token: "?", vocab: Object.fromEntries(tokens.map((token, id) => [token, id])) },
    }),
    "chat_template.jinja":
      "{% for message in messages %}{{ message.content.split('</think>')[-1] }} {% endfor %}" +
      `{% if add_generation_prompt %}{% ${branches.join("{% el")}{% endif %}{% endif %}`,
    "model.safetensors": weights(head),
  };
  const folder = join(scratchFolder(), "scripted");
  mkdirSync(folder);
  for (const [name, content] of Object.entries(files)) writeFileSync(join(folder, name), content);
  return folder;
}

/** @param {Float32Array} head */
function weights(head) {
  const identity = head.map((_, index) => Number(index % (WIDTH + 1) === 0));
  const [zeros, ones] = [head.map(() => 0), new Float32Array(WIDTH).fill(1)];
  const projections = [..."qkvo"].map((it) => `self_attn.${it}`).concat("mlp.gate", "mlp.up", "mlp.down");
  const tensors = Object.entries({
    lm_head: head,
    "model.embed_tokens": identity,
    "model.norm": ones,
    "model.layers.0.input_layernorm": ones,
    "model.layers.0.post_attention_layernorm": ones,
    ...Object.fromEntries(projections.map((name) => [`model.layers.0.${name}_proj`, zeros])),
  });
  let end = 0;
  const header = tensors.map(([name, values]) => {
    const shape = values === ones ? [WIDTH] : [WIDTH, WIDTH];
    return [`${name}.weight`, { dtype: "F32", shape, data_offsets: [end, (end += values.byteLength)] }];
  });
  const data = tensors.map(([, values]) => Buffer.from(values.buffer));
  return Buffer.concat([encodeHeader(Object.fromEntries(header)), ...data]);
}
