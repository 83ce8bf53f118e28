// The official JavaScript client against SmolLM2-135M: node client.js URL

import assert from "node:assert/strict";
import OpenAI from "openai";

const completions = new OpenAI({ baseURL: `${process.argv[2]}/v1`, apiKey: "none", maxRetries: 0 }).chat.completions;
const chat = { model: "any", messages: [{ role: "user", content: "What is the capital of France?" }], temperature: 0 };

const streamed = await completions.stream({ ...chat, stream_options: { include_usage: true } }).finalChatCompletion();
assert.equal(streamed.choices[0].message.content, "The capital of France is Paris.");
assert.equal(streamed.usage.total_tokens, 45);

const properties = { city: { enum: ["Paris", "Rome"] } };
const schema = { type: "object", properties, required: ["city"], additionalProperties: false };
const response_format = { type: "json_schema", json_schema: { name: "city", schema, strict: true } };
const parsed = await completions.parse({ ...chat, response_format });
assert.deepEqual(parsed.choices[0].message.parsed, { city: "Paris" });

await assert.rejects(completions.create({ ...chat, stop: 7 }), { status: 400, param: "stop" });
