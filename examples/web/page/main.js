import { benchmark } from "./benchmark.js";
import { device, withWorker } from "./common.js";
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
try {
  const describe = () => withWorker((call) => call("describe"));
  const about = await describe().catch(async ({ message }) => {
    device.name = "cpu";
    return { ...(await describe()), cause: message };
  });
  banner.className = about.has_gpu ? "" : "failed";
  banner.textContent = about.has_gpu
    ? `Running on ${about.device}.`
    : `WebGPU is not available (${about.cause}), so everything runs on one core of the CPU, and no shader is tested.`;
  for (const [id, start] of Object.entries({ tests, profiler, benchmark })) start(document.getElementById(id), about);
} catch (error) {
  Object.assign(banner, { className: "failed", textContent: `Gradloom cannot start: ${error.message}` });
}
