// Runs the module off the page's thread, where it may also read files without awaiting.

import init, { Session } from "./gradloom_web.js";

const opened = init().then(async ({ memory }) => ({ memory, session: await Session.open(self.name === "gpu") }));

// A panic in an async call surfaces here, and would leave that call unanswered.
onunhandledrejection = ({ reason }) => postMessage({ error: String(reason) });

onmessage = async ({ data: [method, ...args] }) => {
  try {
    const { memory, session } = await opened;
    const result = JSON.parse(await session[method](...args));
    postMessage({ result: { ...result, memory: memory.buffer.byteLength } });
  } catch (error) {
    postMessage({ error: error.message });
  }
};
