// The selected model's results by class and by object size, beside the baseline's in fp32.

const CLASS_METRICS = [
  { key: "ap", title: "AP50-95", getValue: getClassAp, format: formatScore, decimals: SCORE_DECIMALS },
  { key: "recall", title: "Recall", getValue: getClassRecall, format: formatRate, decimals: RATE_DECIMALS },
  { key: "precision", title: "Precision", getValue: getClassPrecision, format: formatRate, decimals: RATE_DECIMALS },
];
const SIZE_METRIC = { ...CLASS_METRICS[1], getValue: getSizeRecall };

// A classifier predicts its top class at any threshold.
const formatConfSuffix = () => (sweep.task === "classify" ? "" : ` at conf ${getConf()}`);

function listComparisonHeaders(row) {
  if (getEvaluation(row) === baselineEvaluation) return ["base"];
  return ["base", row.is_resized ? "resized" : row.label, "change"];
}

// Return the `change` of one class or size, and the `cells` under `listComparisonHeaders(row)`.
function compareGroup(row, { getValue, format, decimals }, index) {
  const [before, after] = [getValue(baselineEvaluation, index), getValue(getEvaluation(row), index)];
  const cells = [format(before), format(after), formatChange(after - before, decimals)];
  return { change: after - before, cells: cells.slice(0, listComparisonHeaders(row).length) };
}

function renderClassTable(row) {
  const evaluation = getEvaluation(row);
  const metrics = CLASS_METRICS.filter(({ key }) => (key === "ap" ? evaluation?.aps.some((ap) => ap != null) : evaluation?.counts));
  $("#classes").hidden = !metrics.length;
  if (!metrics.length) return;
  const entries = sweep.classes.map(([name, objectCount], index) => {
    const comparisons = metrics.map((metric) => compareGroup(row, metric, index));
    const limitedChanges = comparisons.filter((_, position) => metrics[position].key !== "precision").map(({ change }) => change || 0);
    return { cells: [name, objectCount || "–", ...comparisons.flatMap(({ cells }) => cells)], change: Math.min(...limitedChanges) };
  });
  entries.sort((a, b) => a.change - b.change);
  const headers = listComparisonHeaders(row);
  const table = $("#classes table");
  fillTable(table, ["Class", "objects", ...metrics.flatMap(() => headers)], entries.map(({ cells }) => cells));

  // A narrow screen shows the columns of one metric.
  const shownMetric = metrics.find(({ key }) => key === state.classMetric) ?? metrics[0];
  for (const { cells } of table.rows) {
    [...cells].slice(2).forEach((cell, index) => {
      cell.classList.toggle("other-metric", metrics[Math.floor(index / headers.length)] !== shownMetric);
      cell.classList.toggle("metric-start", index % headers.length === 0);
      cell.classList.toggle("change", index % headers.length === 2);
    });
  }
  const createTitle = (metric) => createElement("th", { colSpan: headers.length, className: metric === shownMetric ? "" : "other-metric" }, metric.title);
  table.tHead.prepend(createElement("tr", {}, createElement("th", { colSpan: 2 }), ...metrics.map(createTitle)));
  for (const button of $("#class-metrics").children) button.hidden = metrics.length < 2 || !metrics.some(({ key }) => key === button.value);
  setPressedButton($("#class-metrics"), shownMetric.key);
  $("#classes h3").textContent = `By class, on val${evaluation.counts ? formatConfSuffix() : ""}`;
}

function describeSize(name) {
  const index = sweep.sizeBounds.findIndex(([other]) => other === name);
  const [lowerBound, upperBound] = [sweep.sizeBounds[index][1], sweep.sizeBounds[index + 1]?.[1]];
  const range = upperBound ? `${Math.round(100 * lowerBound)}–${formatPercent(upperBound)}` : `${formatPercent(lowerBound)}+`;
  return createElement("span", {}, `${name} `, createElement("span", { className: "muted size-range" }, range));
}

function renderSizeTable(row) {
  $("#sizes").hidden = !sweep.sizes.length || !getEvaluation(row)?.counts;
  if ($("#sizes").hidden) return;
  const cellRows = sweep.sizes.map(([name, objectCount], index) => [describeSize(name), objectCount, ...compareGroup(row, SIZE_METRIC, index).cells]);
  const table = $("#sizes table");
  fillTable(table, ["Size", "objects", ...listComparisonHeaders(row)], cellRows);
  for (const { cells } of table.rows) cells[4]?.classList.add("change");
  $("#sizes h3").textContent = `Recall by object size, on val${formatConfSuffix()}`;
}
