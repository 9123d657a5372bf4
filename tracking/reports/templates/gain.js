// The split of the pick's speedup and drop among precision, input shape and pruning.

const GAIN_COLORS = { precision: "reference", "input shape": "shape", pruning: "accent" };

// `row` is undefined if there is no pick.
function renderGain(row) {
  const figure = $("#gain");
  const parts = row?.gain ?? [];
  figure.hidden = !parts.length;
  if (figure.hidden) return;
  const getStyle = (optimization) => `--part-color: var(--${GAIN_COLORS[optimization] ?? "muted"})`;
  const totalSpeedup = parts.reduce((product, [, speedup]) => product * (speedup ?? 1), 1);
  const hasPrecisionSpeedup = parts.some(([optimization, speedup]) => optimization === "precision" && speedup != null);
  figure.querySelector("h3").textContent =
    `Sources of ${row.trial}'s speedup of ${formatSpeedup(totalSpeedup)}${hasPrecisionSpeedup ? " over the base model in fp32" : ""}`;
  // Speedups multiply, so the segments are proportional to their logarithms.
  const segments = parts
    .filter(([, speedup]) => speedup > 1)
    .map(([optimization, speedup]) => createElement("span", { style: `${getStyle(optimization)}; flex: ${1000 * Math.log(speedup)}` }));
  figure.querySelector(".bar").replaceChildren(...segments);
  const createItem = ([optimization, speedup, drop]) =>
    createElement(
      "li",
      { style: getStyle(optimization) },
      `${optimization} `,
      createElement("b", {}, speedup == null ? "not timed" : formatSpeedup(speedup)),
      createElement("span", { className: "muted" }, `, score ${formatChange(-drop)}`),
    );
  figure.querySelector("ul").replaceChildren(...parts.map(createItem));
}
