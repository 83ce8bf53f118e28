// A tool loop and a second turn with the Vercel AI SDK: node vercel.js URL

import assert from "node:assert/strict";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const settings = { baseURL: `${process.argv[2]}/v1`, apiKey: "none" };
const forecast = tool({
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `It rains in ${city}.`,
});

const openai = createOpenAI(settings);
for (const model of [openai("local"), openai.chat("local"), createAnthropic(settings)("local")]) {
  for (const generate of [generateText, streamText]) {
    const messages = [{ role: "user", content: "How is the weather in Oslo?" }];
    const options = { model, tools: { forecast }, stopWhen: stepCountIs(3), maxRetries: 0 };
    const first = await generate({ ...options, messages });
    const steps = await first.steps;
    assert.equal(steps[0].toolResults[0].output, "It rains in Oslo.");
    assert.equal(steps[1].text, "The tool has answered.");

    messages.push(...(await first.responseMessages), { role: "user", content: "Thanks." });
    assert.equal(await (await generate({ ...options, messages })).text, "The tool has answered.");
  }
}
