// Where a checkpoint's files come from: the visitor's disk, or the hub.

import { download, megabytes } from "./download.js";

const [CONFIG, WEIGHTS, INDEX] = ["config.json", "model.safetensors", "model.safetensors.index.json"];

export const LINKS_HINT =
  "Browsers leave out symbolic links, which the hub's cache is made of. " +
  "Copy such a folder with cp -RL, and choose the copy.";

/**
 * A source has a `name`, and `get` gives one of its files or nothing. Its `hint` may say why a file
 * seems to be missing.
 */
export async function checkpoint({ name, get, hint = "" }) {
  const need = async (file, wanted = file) => {
    const found = await get(file);
    if (!found) throw new Error(`${name} has no ${wanted}. ${hint}`.trim());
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

export function fromFolder(files) {
  const [name] = files[0].webkitRelativePath.split("/");
  const get = (path) => files.find((file) => file.webkitRelativePath === `${name}/${path}`);
  return { name, get, hint: LINKS_HINT };
}

export function fromHub(text, say, signal) {
  const { model, revision = "main", folder = "" } = parseModel(text);
  const name = `${model}${revision === "main" ? "" : `@${revision}`}${folder}`;
  const root = `https://huggingface.co/${model}/resolve/${encodeURIComponent(revision)}${folder}`;
  const get = async (file) => {
    const progress = (bytes) => say(`Downloading ${file}: ${megabytes(bytes)}…`);
    say(`Asking the hub for ${file}…`);
    const answer = download(`${root}/${file}`, { signal, progress });
    const { status, blob } = await answer.catch(({ message }) => {
      throw new Error(`The download of ${file} from the hub failed (${message}). Try again.`);
    });
    if (blob) return new File([blob], file);
    if (status === 404) return null;
    throw new Error(refusal(name, status));
  };
  return { name, get };
}

/** `name` or `owner/name`. The oldest models, such as gpt2, need no owner. */
const MODEL = String.raw`(?<model>\w[\w.-]*(?:/\w[\w.-]*)??)`;
const NAME = new RegExp(`^${MODEL}(?:@(?<revision>\\S+))?$`);
const HOST = /^(?:https?:\/\/)?(?:www\.)?(?:huggingface|hf)\.co\//i;
const VIEW = "/(?<view>tree|blob|resolve)/(?<revision>[^/]+)(?<path>/.*)?";
const PAGE = new RegExp(`^(?!(?:datasets|spaces)/)${MODEL}(?:${VIEW})?$`);

/** Reads a model's name, or the address of its page, of one of its folders or of a file there. */
function parseModel(text) {
  const page = HOST.test(text) && text.replace(HOST, "").replace(/\/*(?:[?#].*)?$/, "");
  const found = page === false ? NAME.exec(text) : PAGE.exec(page);
  if (!found) {
    const forms = "Give its name, such as openai-community/gpt2, or the address of its page.";
    throw new Error(`"${text}" is not a model on the hub. ${forms}`);
  }
  const { model, revision, view, path = "" } = found.groups;
  if (!view) return { model, revision };
  const folder = view === "tree" ? path : path.replace(/\/[^/]*$/, "");
  return { model, revision: decodeURIComponent(revision), folder };
}

function refusal(name, status) {
  // The hub does not tell a visitor whether a model that it withholds exists.
  if (status === 401 || status === 403) {
    return `The hub refuses ${name} (${status}). It may be misspelt, private or gated.`;
  }
  if (status === 429) return "The hub has had too many requests (429). Try again in a few minutes.";
  if (status >= 500) return `The hub has a fault of its own (${status}). Try again later.`;
  return `The hub answers the request for ${name} with status ${status}.`;
}
