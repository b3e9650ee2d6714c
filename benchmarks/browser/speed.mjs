// Loads files in onnxruntime-web on one thread, and times them in turns.

export default async function measure({ files, seconds }) {
  // A WebAssembly memory never shrinks, so its size is the most that the runtime has needed.
  let memory;
  WebAssembly.Memory = new Proxy(WebAssembly.Memory, {
    construct: (type, settings) => (memory = new type(...settings)),
  });
  const ort = await import("./dist/ort.wasm.min.mjs");
  ort.env.wasm.numThreads = 1;

  const results = [];
  const runs = [];
  for (const { address, inputs } of files) {
    const bytes = new Uint8Array(await (await fetch(address)).arrayBuffer());
    const feed = {};
    for (const [name, { type, shape, values }] of Object.entries(inputs)) {
      feed[name] = new ort.Tensor(type, values, shape);
    }
    const started = performance.now();
    const session = await ort.InferenceSession.create(bytes);
    const load = performance.now() - started;
    const output = (await session.run(feed))[session.outputNames[0]];
    results.push({ load, memory: memory.buffer.byteLength, output: [...output.data], times: [] });
    runs.push(() => session.run(feed));
  }
  for (const end = performance.now() + 1000 * seconds; performance.now() < end; ) {
    for (const [at, run] of runs.entries()) {
      const started = performance.now();
      await run();
      results[at].times.push(performance.now() - started);
    }
  }
  return { version: ort.env.versions.web, results };
}
