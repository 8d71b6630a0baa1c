import { benchmark } from "./benchmark.js";
import { element } from "./common.js";
import { loadCompiler } from "./compiler.js";
import { profiler } from "./profiler.js";
import { tests } from "./tests.js";

const tabs = [...document.querySelectorAll("[role=tab]")];
function select(chosen) {
  for (const tab of tabs) {
    tab.ariaSelected = tab === chosen;
    document.getElementById(tab.getAttribute("aria-controls")).hidden = tab !== chosen;
  }
}
tabs.forEach((tab) => (tab.onclick = () => select(tab)));
select(tabs[0]);

const banner = document.getElementById("device");
const announce = (textContent, className = "") => Object.assign(banner, { textContent, className });

async function start() {
  announce("Loading the compiler…");
  try {
    const compiler = await loadCompiler();
    for (const [id, fill] of Object.entries({ tests, profiler, benchmark })) {
      fill(document.getElementById(id), compiler);
    }
    const { has_gpu, device, cause } = compiler.about;
    const fallback = "so everything runs on one core of the CPU, and no shader is tested";
    if (has_gpu) announce(`Running on ${device}.`);
    else announce(`WebGPU is not available (${cause}), ${fallback}.`, "failed");
  } catch (error) {
    announce(`Gradloom cannot start: ${error.message}. `, "failed");
    banner.append(Object.assign(element("button", "", "Try again"), { onclick: start }));
  }
}
start();
