// What the tabs share.

/** Where workers run, `gpu` or `cpu`. None of them falls back alone, so the banner is true of all. */
export const device = { name: "gpu" };

/** Lends `work` a function that calls a new worker, one call at a time. Ending the worker frees all that it held. */
export async function withWorker(work) {
  const worker = new Worker("worker.js", { type: "module", name: device.name });
  const call = (...message) =>
    new Promise((resolve, reject) => {
      worker.onmessage = ({ data }) => ("error" in data ? reject(new Error(data.error)) : resolve(data.result));
      worker.onerror = ({ message }) => reject(new Error(message ?? "the compiler's files cannot be loaded"));
      worker.postMessage(message);
    });
  try {
    return await work(call);
  } finally {
    worker.terminate();
  }
}

/** Strings among `children` become text, never markup. */
export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** Runs `job` when a tab's form is sent. It reports progress through its second argument, and returns its verdict. */
export function onSubmit(section, job) {
  const [form, output] = [section.querySelector("form"), section.querySelector("output")];
  // Jobs would disturb each other's times.
  const disable = (disabled) => document.querySelectorAll("fieldset").forEach((all) => (all.disabled = disabled));
  const say = (textContent, className = "") => Object.assign(output, { textContent, className });
  form.querySelector("fieldset").disabled = false;
  form.onsubmit = async (event) => {
    event.preventDefault();
    disable(true);
    try {
      say(await job(form.elements, say), "passed");
    } catch (error) {
      say(error.message, "failed");
    }
    disable(false);
  };
}

export const megabytes = (bytes) => `${+(bytes / 1e6).toPrecision(3)} MB`;
