// The detail view of the selected model: its results, settings, pruning results and γ histograms.

function getDetailTitle(row) {
  if (row === baseline) return "Base model";
  if (row.is_resized) return `Base model at ${formatInputShape(row)}`;
  return row.reference ? `Reference ${row.label}` : `Trial ${row.trial}`;
}

// Render the parts that depend on the limits and the target.
function renderDetailResults(row) {
  const results = listResultColumns().map(({ header, format, getValue }) => [header.replace("\n", ", "), format(getValue(row))]);
  fillDefinitionList($("#results"), results.filter(([, value]) => value !== "–"));
  renderMessages($("#detail-note"), [...describeViolations(row), row.classRegressions]);
  renderProperties(row, sweep.details[row.trial]);
  renderClassTable(row);
  renderSizeTable(row);
}

// Render the parts that depend on `row` only.
function renderDetail(row) {
  const detail = sweep.details[row.trial];
  $("#detail-title").textContent = getDetailTitle(row);
  renderFigure($("#channels"), buildChannelTraces(detail), {
    barmode: "overlay",
    hovermode: "x unified",
    xaxis: { type: "category", showticklabels: false, showgrid: false, title: { text: "Convolutions, from input to head" } },
  });
  renderFigure($("#gammas"), buildGammaTraces(row, detail), {
    xaxis: { title: { text: "|γ|" }, rangemode: "tozero" },
    yaxis: { title: { text: "Density" }, rangemode: "tozero" },
  });
  renderCurves(detail.curves);
  renderExamples(row);
}

// Entries with a falsy value are omitted.
function fillDefinitionList(list, entries) {
  const createEntry = ([name, value]) => createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, value));
  list.replaceChildren(...entries.filter(([, value]) => value).map(createEntry));
}

function renderProperties(row, detail) {
  const { measure, levels, isSparsityEffective } = detail;
  const hasGammaThreshold = measure && row.settings.criterion !== "fisher";
  const speedupFactors = row.gain.map(([optimization, speedup]) => `${optimization} ${formatSpeedup(speedup)}`);
  fillDefinitionList($("#properties"), [
    ...sweep.settings.filter((name) => name in row.settings).map((name) => [name, formatSetting(row.settings[name])]),
    ["file", row.reference],
    ["speedup from", speedupFactors.length > 1 && speedupFactors.join(", ")],
    [`${sweep.metric} in fp32`, isConverted(row) && formatScore(row.float_map50_95)],
    ["fine-tuned for", row.epochs && `${row.epochs} epochs${detail.isDraft ? ", as a draft" : ""}`],
    ["continues", row.extends],
    ["removed", measure && `${formatPercent(row.ratio_reached)} of ${measure}`],
    ["sparsity effective", isSparsityEffective != null && (isSparsityEffective ? "yes" : "no")],
    ["safe limit", hasGammaThreshold && `|γ| ${detail.safe_gamma.toPrecision(3)}, at ratio ${detail.safe_ratio.toFixed(3)}`],
    ["removed blocks", detail.removed_blocks?.join(", ")],
    ["removed levels", levels?.removed.join(", ")],
    ["removed stage", levels?.stage],
    ["object sizes checked", levels && `${levels.object_sizes.map(Math.round).join(" to ")} px`],
    ["unpruned blocks", detail.whole_blocks?.join(", ")],
    ["weights", row.weights],
    [row.status, row.reason],
  ]);
}

function buildChannelTraces({ layoutIndex, channelCounts }) {
  if (!channelCounts?.length) return [];
  const layers = sweep.layouts[layoutIndex];
  const x = layers.map(([name]) => escapeHtml(name));
  return [
    { type: "bar", name: "before", x, y: layers.map(([, unprunedCount]) => unprunedCount), marker: { color: getColor("border") } },
    { type: "bar", name: "after", x, y: channelCounts, marker: { color: getColor("accent") } },
  ];
}

function buildGammaTraces(row, { gammas, gammasBeforePruning }) {
  const series = [
    { name: "base", histogram: sweep.details.base?.gammas, colorName: "muted" },
    { name: "after sparse training", histogram: row.settings.sparsity && gammasBeforePruning, colorName: "pick" },
    { name: row.label, histogram: row !== baseline && gammas, colorName: "accent" },
  ];
  return series
    .filter(({ histogram }) => histogram)
    .map(({ name, histogram: { width, counts }, colorName }) => {
      const area = width * counts.reduce((sum, count) => sum + count);
      const y = [...counts, 0].map((count) => count / area);
      const line = { shape: "hv", width: 1.5, color: getColor(colorName) };
      return { name: escapeHtml(name), x: y.map((_, bin) => bin * width), y, mode: "lines", line, fill: "tozeroy", fillcolor: `${line.color}22` };
    });
}
