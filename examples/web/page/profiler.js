// The tab that times a model.

import { element, onSubmit, tell } from "./common.js";
import { megabytes } from "./download.js";
import { LINKS_HINT, checkpoint, fromFolder, fromHub } from "./sources.js";

export function profiler(section, { withWorker }) {
  const result = section.querySelector(".result");
  const { folder, id } = section.querySelector("form").elements;
  // A folder with only links in it comes as no files, or as if the dialogue had been dismissed.
  folder.onchange = folder.oncancel = () => {
    if (!folder.files.length) return tell(section, `No files came from a folder. ${LINKS_HINT}`);
    id.value = "";
    tell(section, "");
  };
  id.oninput = () => (folder.value = "");

  onSubmit(section, async ({ tokens }, say, signal) => {
    result.hidden = true;
    const [files, model] = [[...folder.files], id.value.trim()];
    if (!files.length && !model) {
      throw new Error(`Choose a folder with files in it, or name a model. ${LINKS_HINT}`);
    }
    const source = files.length ? fromFolder(files) : fromHub(model, say, signal);
    const { config, shards } = await checkpoint(source);
    say("Loading, compiling and timing…");
    const title = `${source.name}, on ${tokens.value} tokens`;
    const work = (call) => call("profile", title, config, shards, +tokens.value);
    const { html, trace, memory } = await withWorker(work, signal);

    show(result, html, trace);
    const size = shards.reduce((sum, shard) => sum + shard.size, 0);
    return `Done. The checkpoint has ${megabytes(size)}, and WebAssembly's memory grew to ${megabytes(memory)}.`;
  });
}

function show(result, html, trace) {
  const [report, events] = result.querySelectorAll("a");
  for (const [link, text, type] of [[report, html, "text/html"], [events, trace, "application/json"]]) {
    URL.revokeObjectURL(link.href);
    link.href = URL.createObjectURL(new Blob([text], { type }));
  }
  // A frame that was used again would keep the revoked address in the browser's history.
  result.querySelector("iframe")?.remove();
  const frame = { sandbox: "allow-same-origin", title: "The report", src: report.href };
  result.append(Object.assign(element("iframe", ""), frame));
  result.hidden = false;
}
