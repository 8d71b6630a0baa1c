// The tab that times a model, from the visitor's disk or from the hub.

import { megabytes, onSubmit, withWorker } from "./common.js";

const [CONFIG, WEIGHTS, INDEX] = ["config.json", "model.safetensors", "model.safetensors.index.json"];

export function profiler(section) {
  const [result, { folder, id }] = [section.querySelector(".result"), section.querySelector("form").elements];
  folder.onchange = () => (id.value = "");
  id.oninput = () => (folder.value = "");

  onSubmit(section, async ({ tokens }, say) => {
    result.hidden = true;
    const source = folder.files.length ? fromFolder([...folder.files]) : fromHub(id.value.trim(), say);
    const { config, shards } = await checkpoint(source);
    say("Loading, compiling and timing…");
    const title = `${source.name}, on ${tokens.value} tokens`;
    const { html, trace, memory } = await withWorker((call) => call("profile", title, config, shards, +tokens.value));

    const [report, events] = result.querySelectorAll("a");
    for (const [link, text, type] of [[report, html, "text/html"], [events, trace, "application/json"]]) {
      URL.revokeObjectURL(link.href);
      link.href = URL.createObjectURL(new Blob([text], { type }));
    }
    result.querySelector("iframe").src = report.href;
    result.hidden = false;
    const size = shards.reduce((sum, shard) => sum + shard.size, 0);
    return `Done. The checkpoint has ${megabytes(size)}, and WebAssembly's memory grew to ${megabytes(memory)}.`;
  });
}

/** A source has a `name`, and `get` gives one of its files or nothing. */
async function checkpoint({ name, get }) {
  const need = async (file, wanted = file) => {
    const found = await get(file);
    if (!found) throw new Error(`${name} has no ${wanted}.`);
    return found;
  };
  const json = async (file, wanted) => {
    const text = await (await need(file, wanted)).text();
    try {
      return { text, fields: JSON.parse(text) ?? {} };
    } catch ({ message }) {
      throw new Error(`${name}/${file}: ${message}`);
    }
  };
  // GLiNER's own config describes its heads.
  const [outer, single] = [await json(CONFIG), await get(WEIGHTS)];
  const config = (outer.fields.model_type === "extractor" ? await json(`encoder_config/${CONFIG}`) : outer).text;
  if (single) return { config, shards: [single] };
  const { weight_map } = (await json(INDEX, `${WEIGHTS} or ${INDEX}`)).fields;
  if (!weight_map) throw new Error(`${name}/${INDEX} has no weight_map.`);
  const shards = [];
  for (const file of new Set(Object.values(weight_map))) shards.push(await need(file));
  return { config, shards };
}

function fromFolder(files) {
  const [name] = files[0].webkitRelativePath.split("/");
  return { name, get: (file) => files.find(({ webkitRelativePath }) => webkitRelativePath === `${name}/${file}`) };
}

function fromHub(name, say) {
  if (!/^\w[\w.-]*\/\w[\w.-]*$/.test(name)) throw new Error("Choose a folder, or name a model as owner/name.");
  const get = async (file) => {
    const response = await fetch(`https://huggingface.co/${name}/resolve/main/${file}`).catch(({ message }) => {
      throw new Error(`The hub cannot be reached: ${message}.`);
    });
    if (response.status === 404) return null;
    if (!response.ok) throw new Error(`The hub refuses ${name} (${response.status}). It may be misspelt, or gated.`);
    let received = 0;
    const transform = (chunk, stream) => {
      say(`Downloading ${file}: ${megabytes((received += chunk.length))}…`);
      stream.enqueue(chunk);
    };
    // The browser keeps a large blob on its disk.
    return new File([await new Response(response.body.pipeThrough(new TransformStream({ transform }))).blob()], file);
  };
  return { name, get };
}
