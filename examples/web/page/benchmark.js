// The tab that times int4 matrix-vector products and matrix products.

import { element, onSubmit } from "./common.js";

export function benchmark(section, { withWorker, about }) {
  const rows = about.rows.flatMap(({ label, is_small, is_split }, number) => {
    // The CPU has only one way to multiply a vector.
    if (is_split && !about.has_gpu) return [];
    const tick = Object.assign(element("input", ""), { type: "checkbox", checked: is_small });
    const cells = ["number", "number", "bar"].map((style) => element("td", style));
    const row = element("tr", "", element("td", "", element("label", "", tick, ` ${label}`)), ...cells);
    return { label, number, tick, cells, row };
  });
  section.querySelector("tbody").append(...rows.map(({ row }) => row));

  onSubmit(section, async (_, say, signal) => {
    const [chosen, failures] = [rows.filter(({ tick }) => tick.checked), []];
    if (!chosen.length) throw new Error("No row is ticked.");
    for (const row of chosen) {
      say(`Timing ${row.label}…`);
      const timed = withWorker((call) => call("bench", row.number), signal);
      row.timing = await timed.catch(({ message }) => {
        signal.throwIfAborted();
        failures.push(`${row.label}: ${message}`);
      });
      rows.forEach((each) => draw(each, rows));
    }
    if (failures.length) throw new Error(failures.join("\n"));
    return `Timed ${chosen.length} of ${rows.length} rows. Longer bars are faster, among rows of one unit.`;
  });
}

function draw({ timing, cells: [time, rate, bar] }, rows) {
  if (!timing) return [time, rate, bar].forEach((cell) => cell.replaceChildren());
  const best = Math.max(...rows.map((other) => (other.timing?.unit === timing.unit ? other.timing.rate : 0)));
  time.textContent = `${+timing.median_ms.toPrecision(3)} ms`;
  rate.textContent = `${+timing.rate.toPrecision(3)} ${timing.unit}`;
  bar.replaceChildren(Object.assign(element("div", ""), { style: `width: ${(100 * timing.rate) / best}%` }));
}
