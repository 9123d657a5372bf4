// The scatter plot of accuracy against latency, GFLOPs or parameter count.

const LEGEND_SYMBOLS = { diamond: "◆", square: "■", "x-thin": "✕" };

function formatHoverText(row) {
  return [
    `<b>${escapeHtml(row.label)}</b>${isDraft(row) ? ", a draft" : ""}`,
    `${sweep.metric} ${formatScore(row.map50_95)}`,
    `${formatCost(row.latency_ms)} ms on ${escapeHtml(state.target.name)}, ${formatSpeedup(row.speedup)}`,
    `${formatInputShape(row)} px, ${formatCost(row.gflops)} GFLOPs, ${formatCount(row.params)} parameters`,
  ].join("<br>");
}

// Return the rows that are more accurate than every row with a lower value of `axis`.
function computeParetoFront(axis) {
  const paretoFront = [];
  for (const row of eligibleRows.toSorted((a, b) => a[axis] - b[axis] || b.map50_95 - a.map50_95)) {
    if (!paretoFront.length || row.map50_95 > paretoFront.at(-1).map50_95) paretoFront.push(row);
  }
  return paretoFront;
}

function buildLimitLines(axis) {
  const style = { type: "line", layer: "between", line: { color: getColor("pick"), width: 2, dash: "dash" } };
  const minScore = baseline?.float_map50_95 - getLimitValue(MAP_DROP_LIMIT);
  const maxCost = getLimitValue(listLimits().find(({ field, target }) => field === axis && (target ?? state.target) === state.target));
  const lines = [];
  if (minScore > 0) {
    lines.push({ ...style, xref: "paper", x0: 0, x1: 1, y0: minScore, y1: minScore });
  }
  if (maxCost <= 1.5 * Math.max(...eligibleRows.map((row) => row[axis]))) {
    lines.push({ ...style, yref: "paper", x0: maxCost, x1: maxCost, y0: 0, y1: 1 });
  }
  return lines;
}

function buildScatterTrace(name, rows, marker, overrides) {
  return {
    name,
    marker: { symbol: rows.map((row) => (isDraft(row) ? "circle-open" : "circle")), ...marker },
    mode: "markers",
    x: rows.map((row) => row[state.axis]),
    y: rows.map((row) => row.map50_95),
    customdata: rows.map((row) => row.trial),
    hovertext: overrides?.hoverinfo === "skip" ? [] : rows.map(formatHoverText),
    hoverinfo: "text",
    cliponaxis: false,
    ...overrides,
  };
}

const buildLabelOptions = (text, color, textposition) => ({ mode: "markers+text", text, textposition, textfont: { color } });

// Cross out the models that only a rule on classes or object sizes excludes, because no axis shows those.
function buildClassViolationTrace() {
  const findViolations = createViolationFinder();
  const hasOnlyClassViolations = (row) => {
    const violations = findViolations(row);
    return violations.length > 0 && violations.every(({ limit }) => limit.isPerClass);
  };
  const rows = canSelectModel() ? eligibleRows.filter(hasOnlyClassViolations) : [];
  const marker = { size: 11, symbol: "x-thin", color: getColor("error"), line: { width: 1.5, color: getColor("error") } };
  return buildScatterTrace("fails a class or size", rows, marker, { hoverinfo: "skip" });
}

// Return a trace that circles `row`. The trace is empty if `row` is undefined or not eligible.
function buildHighlightTrace(row, color) {
  const rows = row && isEligible(row) ? [row] : [];
  let label = row?.reference ? "" : row?.trial;
  if (row === state.pickedRow) label = `${row?.trial} · pick`;
  const marker = { size: 20, symbol: "circle-open", color, line: { width: 2 } };
  return buildScatterTrace("", rows, marker, { ...buildLabelOptions(label, color, "top left"), hoverinfo: "skip" });
}

// Plotly's legend has equally wide columns, which take half of a narrow chart's height.
function renderParetoLegend(traces, hasLimitLine) {
  const createItem = (name, symbol, color) => createElement("span", { style: `--symbol: "${symbol}"; --symbol-color: ${color}` }, name);
  const items = traces
    .filter(({ name, x }) => name && x.length)
    .map(({ name, marker }) => createItem(name, LEGEND_SYMBOLS[marker.symbol] ?? "●", marker.color));
  if (eligibleRows.some(isDraft)) items.push(createItem("draft", "○", getColor("muted")));
  if (hasLimitLine) items.push(createItem("limit", "╌", getColor("pick")));
  $("#pareto-legend").replaceChildren(...items);
}

function drawParetoChart() {
  const { axis, pickedRow, selectedRow } = state;
  const paretoFront = computeParetoFront(axis);
  const paretoRows = new Set(paretoFront);
  const dominatedRows = eligibleRows.filter((row) => !paretoRows.has(row) && row !== baseline && !row.is_resized);
  const referenceLabels = buildLabelOptions(referenceRows.map((row) => escapeHtml(row.label)), getColor("reference"), "bottom center");
  const traces = [
    buildScatterTrace("dominated", dominatedRows, { size: 7, color: getColor("border-strong") }),
    buildScatterTrace("Pareto front", paretoFront, { size: 9, color: getColor("accent") }, { mode: "lines+markers", line: { shape: "hv", width: 1.5 } }),
    buildScatterTrace("base, resized", eligibleRows.filter((row) => row.is_resized), { size: 11, symbol: "diamond", color: getColor("shape") }),
    buildScatterTrace("base model", eligibleRows.filter((row) => row === baseline), { size: 13, symbol: "diamond", color: getColor("text") }),
    buildScatterTrace("reference", referenceRows, { size: 10, symbol: "square", color: getColor("reference") }, referenceLabels),
    buildClassViolationTrace(),
    buildHighlightTrace(selectedRow === pickedRow ? undefined : selectedRow, getColor("muted")),
    buildHighlightTrace(pickedRow, getColor("pick")),
  ];
  const title = { latency_ms: `Latency on ${escapeHtml(state.target.name)} (ms)`, gflops: "GFLOPs", params: "Parameters" }[axis];
  const shapes = buildLimitLines(axis);
  renderParetoLegend(traces, shapes.length > 0);
  return drawChart($("#pareto-chart"), traces, {
    showlegend: false,
    margin: { l: 40, r: 14, t: 18, b: 36 },
    hovermode: "closest",
    uirevision: title,
    xaxis: { title: { text: title }, rangemode: "tozero" },
    yaxis: { title: { text: `${sweep.metric} on val`, standoff: 10 } },
    shapes,
  });
}
