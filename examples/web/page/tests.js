// The tab that holds every kernel family to the reference.

import { element, onSubmit } from "./common.js";

// The interpreter takes most of the time, so a few workers share the tests.
const WORKERS = Math.min(navigator.hardwareConcurrency, 4);

export function tests(section, { withWorker, about: { trials, digests, has_gpu } }) {
  const all = [
    ...trials.map((name, number) => ({ name, message: ["trial", number] })),
    ...digests.map((name, number) => ({ name: `exact: ${name}`, message: ["digest", number] })),
  ].map((test) => ({ ...test, row: element("tr", "") }));
  const show = ({ name, row }, ...cells) => {
    const blanks = Array.from({ length: cells.length ? 0 : 4 }, () => element("td", ""));
    row.replaceChildren(element("td", "", name), ...cells, ...blanks);
  };
  const list = (chosen) => {
    chosen.forEach((test) => show(test));
    section.querySelector("tbody").replaceChildren(...chosen.map(({ row }) => row));
  };
  list(all);

  onSubmit(section, async ({ only }, say, signal) => {
    const chosen = all.filter(({ name }) => name.toLowerCase().includes(only.value.trim().toLowerCase()));
    if (!chosen.length) throw new Error(`No test's name contains "${only.value}".`);
    list(chosen);
    let [done, failed] = [0, 0];
    const waiting = chosen.values();
    const work = async (call) => {
      for (const test of waiting) {
        say(`${done} of ${chosen.length} done…`);
        try {
          show(test, ...passed(await call(...test.message)));
        } catch (error) {
          failed += 1;
          show(test, Object.assign(element("td", "failed", `failed: ${error.message}`), { colSpan: 4 }));
        }
        done += 1;
      }
    };
    const length = Math.min(WORKERS, chosen.length);
    await Promise.all(Array.from({ length }, () => withWorker(work, signal)));
    const end = has_gpu ? "." : " on the CPU. No shader was tested, as WebGPU is not available.";
    if (failed) throw new Error(`${failed} of ${chosen.length} tests failed${end}`);
    return `${chosen.length > 1 ? `All ${chosen.length} tests` : "The test"} passed${end}`;
  });
}

function passed({ links, error, share_of_bound, digest }) {
  return [
    element("td", "passed", "passed"),
    element("td", "number error", error ? error.toExponential(1) : "0"),
    element("td", "number share", digest ? "" : `${(100 * share_of_bound).toFixed(1)}%`),
    element("td", "place", digest ? `digest ${digest}, as natively` : links),
  ];
}
