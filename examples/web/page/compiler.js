// The compiler's workers. Its files are downloaded once, so that no run depends on the server.

import { download } from "./download.js";

/** Gives the compiler, with `about`: its device, and what there is to run on it. */
export async function loadCompiler() {
  const names = ["worker.js", "gradloom_web.js", "gradloom_web_bg.wasm"];
  const [script, glue, wasm] = await Promise.all(names.map(downloadOwn));
  const address = (blob) => URL.createObjectURL(new Blob([blob], { type: "text/javascript" }));
  const module = await WebAssembly.compile(await wasm.arrayBuffer());
  const files = { script: address(script), glue: address(glue), module };

  // No worker falls back alone, so the description is true of all.
  const open = async (isOnGpu, cause) => {
    const withWorker = (work, signal) => lendWorker(files, isOnGpu, work, signal);
    return { withWorker, about: { ...(await withWorker((call) => call("describe"))), cause } };
  };
  return open(true).catch(({ message }) => open(false, message));
}

async function downloadOwn(name) {
  try {
    const { status, blob } = await download(name);
    if (!blob) throw new Error(`status ${status}`);
    return blob;
  } catch ({ message }) {
    throw new Error(`the download of ${name} failed (${message})`);
  }
}

/**
 * Lends `work` a function that calls a new worker, one call at a time. If the worker dies or
 * `signal` aborts, this throws and leaves that call unanswered, so `work` goes no further.
 */
async function lendWorker({ script, glue, module }, isOnGpu, work, signal) {
  signal?.throwIfAborted();
  const worker = new Worker(script, { type: "module" });
  const ended = new Promise((_, reject) => {
    worker.onerror = ({ message }) => reject(new Error(message ?? "A worker cannot start."));
    signal?.addEventListener("abort", () => reject(signal.reason));
  });
  const call = (...message) =>
    new Promise((resolve, reject) => {
      worker.onmessage = ({ data }) =>
        "error" in data ? reject(new Error(data.error)) : resolve(data.result);
      worker.postMessage(message);
    });
  try {
    return await Promise.race([ended, call("open", glue, module, isOnGpu).then(() => work(call))]);
  } finally {
    // This frees all that it held.
    worker.onmessage = null;
    worker.terminate();
  }
}
