// Runs exported files in onnxruntime-web, and returns the output of each.

export default async function run({ targets, inputs }) {
  const ort = await import("./dist/ort.wasm.min.mjs");
  const feed = {};
  for (const [name, { type, shape, values }] of Object.entries(inputs)) {
    feed[name] = new ort.Tensor(type, values, shape);
  }
  const outputs = {};
  for (const target of targets) {
    const session = await ort.InferenceSession.create(`exports/${target}.onnx`);
    outputs[target] = [...(await session.run(feed)).output.data];
  }
  return outputs;
}
