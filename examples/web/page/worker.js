// Runs the module off the page's thread, where it may also read files without awaiting.

let memory, session;

/** The first call. The others are the session's methods. */
async function open(glue, module, isOnGpu) {
  const { default: init, Session } = await import(glue);
  ({ memory } = await init({ module_or_path: module }));
  session = await Session.open(isOnGpu);
}

// A panic in an async call surfaces here, and would leave that call unanswered.
onunhandledrejection = ({ reason }) => postMessage({ error: String(reason) });

onmessage = async ({ data: [method, ...args] }) => {
  try {
    const result =
      method === "open" ? await open(...args) : JSON.parse(await session[method](...args));
    postMessage({ result: { ...result, memory: memory.buffer.byteLength } });
  } catch (error) {
    postMessage({ error: error.message });
  }
};
