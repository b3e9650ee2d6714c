// Ranks the page's sentences by their cosine with a query. docs/browser.md says how to serve it.

const BATCH_SIZE = 16;
const RESULTS_SHOWN = 10;
const element = (selector) => document.querySelector(selector);
const besidePage = (path) => new URL(path, import.meta.url);

async function loadEncoder() {
  const { AutoModel, AutoTokenizer, env } = await import(
    "./node_modules/@huggingface/transformers/dist/transformers.min.js"
  );
  env.allowRemoteModels = false;
  env.allowLocalModels = true;
  env.localModelPath = besidePage(".").pathname;
  // Its own cache never asks the server again, so it would hide a newly converted model.
  env.useBrowserCache = false;
  // By default onnxruntime's WebAssembly comes from a CDN.
  const runtime = besidePage("node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded");
  env.backends.onnx.wasm.wasmPaths = { mjs: `${runtime}.mjs`, wasm: `${runtime}.wasm` };

  const model = await AutoModel.from_pretrained("model");
  const tokenizer = await AutoTokenizer.from_pretrained("model");
  return async (texts) => {
    const outputs = await model(tokenizer(texts, { padding: true, truncation: true }));
    if (!outputs.sentence_embedding) {
      throw new Error("The model is no sentence encoder. Convert it with --task embedding.");
    }
    return outputs.sentence_embedding.normalize(2, -1).tolist();
  };
}

const vectors = new Map();

async function embedNew(encode, texts) {
  const missing = [...new Set(texts)].filter((text) => !vectors.has(text));
  for (let start = 0; start < missing.length; start += BATCH_SIZE) {
    element("#status").textContent = `Reading ${start + 1} of ${missing.length}…`;
    await new Promise(setTimeout); // Lets the page draw.
    const batch = missing.slice(start, start + BATCH_SIZE);
    (await encode(batch)).forEach((vector, row) => vectors.set(batch[row], vector));
  }
}

function resultItem({ sentence, score }) {
  const [item, figure] = [document.createElement("li"), document.createElement("span")];
  figure.className = "score";
  figure.textContent = score.toFixed(3);
  item.append(figure, sentence); // A string becomes a text node, never markup.
  return item;
}

async function search(encode) {
  const query = element("#query").value.trim();
  const lines = element("#sentences").value.split("\n");
  const sentences = lines.map((line) => line.trim()).filter(Boolean);
  await embedNew(encode, [query, ...sentences]);
  const wanted = vectors.get(query);
  const cosine = (vector) => vector.reduce((sum, value, at) => sum + value * wanted[at], 0);
  const ranked = sentences
    .map((sentence) => ({ sentence, score: cosine(vectors.get(sentence)) }))
    .sort((a, b) => b.score - a.score)
    .slice(0, RESULTS_SHOWN);
  element("#results").replaceChildren(...ranked.map(resultItem));
  return `The closest ${ranked.length} of ${sentences.length}:`;
}

try {
  const encode = await loadEncoder();
  element("form").addEventListener("submit", async (event) => {
    event.preventDefault();
    element("button").disabled = true;
    element("#status").textContent = await search(encode).catch((error) => error.message);
    element("button").disabled = false;
  });
  element("#status").textContent = "Ready.";
  element("button").disabled = false;
} catch (error) {
  element("#status").textContent =
    `Could not load: ${error.message} Run npm install in this page's folder, and save a ` +
    "sentence encoder there with --save-pretrained model.";
}
