// How the chat page shows replies and reads files. `src/runtime` tests the parser and the decoder themselves.

import assert from "node:assert/strict";
import { test } from "node:test";
import { highlight } from "../../web/page/markdown/highlight.js";
import { SCRIPTED, openPage } from "./support/page-suite.js";
import { randomNumbers } from "./support/random.js";

const { raw } = String;

/** @param {string} text one line */
function pdf(text) {
  const content = `BT /F 12 Tf 72 700 Td (${text}) Tj ET`;
  const objects = [
    "<</Type/Catalog/Pages 2 0 R>>",
    "<</Type/Pages/Kids[3 0 R]/Count 1>>",
    "<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents 4 0 R/Resources<</Font<</F 5 0 R>>>>>>",
    `<</Length ${content.length}>>\nstream\n${content}\nendstream`,
    "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
  ];
  let [file, table] = ["%PDF-1.4\n", "xref\n0 6\n0000000000 65535 f \n"];
  objects.forEach((object, index) => {
    table += `${String(file.length).padStart(10, "0")} 00000 n \n`;
    file += `${index + 1} 0 obj\n${object}\nendobj\n`;
  });
  return `${file}${table}trailer\n<</Size 6/Root 1 0 R>>\nstartxref\n${file.length}\n%%EOF\n`;
}

test("replies show what the model wrote", async (t) => {
  const chat = await openPage(t);
  const { page, replies } = chat;
  let imports = 0;
  const show = async (/** @type {string} */ text) => {
    const id = `reply-${imports++}`;
    const turn = { id, parent: null, created: 0, question: { text: id, files: [] }, answer: { text } };
    const rest = { title: "", updated: 0, style: {}, draft: { text: "", files: [] }, current: null };
    await chat.choose("import-input", "a.json", JSON.stringify({ version: 2, id, turns: [turn], ...rest }));
    await chat.questions.getByText(id).waitFor();
  };

  await t.test("arithmetic and paths keep every character", async () => {
    const text = raw`(2+3)*(4+5)*(6+7) and 2*3*4 in C:\Users\me\.ssh\_old, \\server\share or __init__.py for $5 or $6`;
    await show(text);
    assert.equal(await replies.innerText(), text);
  });

  await t.test("formulas are typeset, and one that cannot be stays as it is", async () => {
    const matrix = raw`\begin{pmatrix} 1 \\ 2 \end{pmatrix}` + "\n- 3x\n=\n0";
    await show(
      raw`$x^*$ and $\|y^*\|_2$, $\nonsense{a}$, $\includegraphics{http://127.0.0.1:1/a.png}$` +
        `\n\n\\[\n${matrix}\n\\]`,
    );
    await replies.locator(".katex-display").waitFor();
    const sources = await replies.locator("annotation").allTextContents();
    assert.deepEqual([sources[0], sources[1], sources.at(-1)?.trim()], ["x^*", raw`\|y^*\|_2`, matrix]);
    assert.match(await replies.innerText(), /\\nonsense\{a\}/);
    assert.equal(await replies.locator("img, li, h1").count(), 0);
  });

  await t.test("Arabic runs from right to left", async () => {
    await show("- مرحبا بالعالم\n\n> שלום עולם\n\n| اسم | عمر |\n|---|---|\n| أ | ب |");
    assert.equal(await replies.locator(":is(ul, blockquote, table):dir(rtl)").count(), 3);
    assert.equal(await replies.locator("blockquote").evaluate((it) => getComputedStyle(it).borderRightWidth), "2px");
  });

  await t.test("emphasis, cells, links and lists are as in other chat apps", async () => {
    await show(
      "**注意：**这是重点。https://a.example/b，好\n\n|a|b|\n|-|-:|\n|x<br>y|2|\n\n1. a\n1. b\n\n- [x] c\n- [ ] d",
    );
    assert.equal(await replies.locator("strong").innerText(), "注意：");
    assert.equal(await replies.locator("a").getAttribute("href"), "https://a.example/b");
    assert.deepEqual(await replies.locator("td").allInnerTexts(), ["x\ny", "2"]);
    const counts = ["td.right", "ol > li", ":checked", "input"].map((it) => replies.locator(it).count());
    assert.deepEqual(await Promise.all(counts), [1, 2, 1, 2]);
  });

  await t.test("a fence within a fence, and one under a list item, are copied whole", async () => {
    for (const [text, code] of [
      ["```markdown\nRun:\n```sh\nls\n```\nDone\n```", "Run:\n```sh\nls\n```\nDone"],
      ["1. Run:\n   ```sh\nls\n   ```", "ls"],
    ]) {
      await show(text);
      await chat.button("Copy the code").click();
      assert.equal(await page.evaluate(() => navigator.clipboard.readText()), code);
    }
  });
});

test("code that is still being written can be copied, and is closed in an export", async (t) => {
  const chat = await (await openPage(t)).load(SCRIPTED);
  const { page } = chat;
  await chat.send("endless");
  await page.getByText("let b;").waitFor();
  // The code grows between the press and the release.
  const pressed = await chat.button("Copy the code").elementHandle();
  const before = (await page.locator("code").innerText()).length;
  await page.waitForFunction((before) => Number(document.querySelector("code")?.innerText.length) > before, before);
  await pressed?.click();
  assert.ok((await page.evaluate(() => navigator.clipboard.readText())).length > before);
  await chat.stopOnceItWrites();
  assert.match(await chat.exported("Export as Markdown"), /let [ab];\n```\n\n\*Stopped\*\n$/);
});

test("a file attaches as its text however it was saved, or is refused with the reason", async (t) => {
  const chat = await (await openPage(t)).load(SCRIPTED, { context: 128 });
  const text = "item,price\nCafé,£5\n";
  const saved = text.replaceAll("\n", "\r\n");
  const files = [`\ufeff${saved}`, Buffer.from(saved, "latin1"), Buffer.from(`\ufeff${saved}`, "utf16le"), pdf("Warp")];
  for (const [index, content] of files.entries()) {
    await chat.choose("attach-input", `file-${index}`, content);
    await chat.page.locator("#attachments").getByText(`file-${index}`).waitFor();
  }
  await chat.ask("hi");
  const [{ question }] = JSON.parse(await chat.exported("Export as JSON")).turns;
  assert.deepEqual(
    question.files.map((/** @type {any} */ file) => file.text),
    [text, text, text, "Warp\n"],
  );

  for (const [content, reason] of [
    ["\0\x01\x02", "is not a text file"],
    [" \n", "is empty"],
    ["a ".repeat(200), "has 200 tokens and the context holds 128"],
    [pdf(""), "is a PDF with no text"],
    [pdf("a").replace("/F 12", "/G 12"), "is a damaged PDF"],
  ]) {
    await chat.choose("attach-input", "bad", content);
    await chat.page.getByRole("alert").getByText(reason).waitFor();
  }
});

test("colouring code loses no character", () => {
  const pieces = ["if", "f(", '"', "'", "\\", "//", "/*", "*/", "#", "1.5", " ", "\n", "字"];
  const random = randomNumbers(1);
  for (let round = 0; round < 1000; round++) {
    const code = Array.from({ length: random(40) }, () => pieces[random(pieces.length)]).join("");
    assert.equal(
      highlight(code, round % 2 ? "c" : "py")
        .map((piece) => piece.text)
        .join(""),
      code,
    );
  }
});
