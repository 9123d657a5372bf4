// The training curves. Each stage has its own epoch axis, so that epochs match those in a stop reason.

const STAGE_TITLES = { base: "Base training epoch", sparse: "Sparse epoch", finetune: "Fine-tuning epoch" };
const MAX_EPOCH_TICKS = 8;
const STAGE_GAP_FRACTION = 0.05;

// Return the stages that have epochs, each with its series and its horizontal axis.
function listStages(curves) {
  const names = Object.keys(STAGE_TITLES).filter((name) => curves[name]?.epoch.length);
  return names.map((name, index) => {
    const { epoch: epochs, ...series } = curves[name];
    const suffix = index ? index + 1 : "";
    const width = (1 + STAGE_GAP_FRACTION) / names.length;
    const axis = createAxis({
      title: { text: STAGE_TITLES[name] },
      anchor: "y",
      domain: [index * width, (index + 1) * width - STAGE_GAP_FRACTION],
      range: [0.5, epochs.at(-1) + 0.5],
      tick0: 0,
      dtick: getEpochTickStep(epochs.at(-1), MAX_EPOCH_TICKS / names.length),
    });
    const color = getColor(name === "finetune" ? "accent" : "muted");
    return { name, epochs, series, color, axis, axisId: `x${suffix}`, axisKey: `xaxis${suffix}` };
  });
}

// Return the smallest of 1, 2, 5, 10, 20, ... that gives at most `maxTickCount` ticks.
function getEpochTickStep(epochCount, maxTickCount) {
  const minStep = Math.max(1, epochCount / maxTickCount);
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  return [1, 2, 5, 10].map((factor) => factor * magnitude).find((step) => step >= minStep);
}

function buildLineTrace(stage, name, y, line = {}) {
  return {
    name,
    x: stage.epochs,
    xaxis: stage.axisId,
    y,
    mode: "lines+markers",
    connectgaps: true,
    marker: { size: 4 },
    line: { color: stage.color, width: 1.5, ...line },
  };
}

function buildLossTrace(stage) {
  const { lr, gamma_small, map50, map50_95, ...lossTerms } = stage.series;
  const termNames = Object.keys(lossTerms);
  const summedNames = "loss" in lossTerms ? ["loss"] : termNames;
  const totalLoss = stage.epochs.map((_, index) => summedNames.reduce((sum, name) => sum + (lossTerms[name][index] ?? NaN), 0));
  const hovertext = stage.epochs.map((_, index) => termNames.map((name) => `${escapeHtml(name)} ${lossTerms[name][index]}`).join("<br>"));
  return { ...buildLineTrace(stage, stage.name, totalLoss), hovertext };
}

function buildScoreTraces(stage) {
  const { map50_95: scores, gamma_small: nearZeroFractions } = stage.series;
  const traces = [];
  if (scores) traces.push(buildLineTrace(stage, `${sweep.metric}, ${stage.name}`, scores));
  if (nearZeroFractions) {
    traces.push(buildLineTrace(stage, "fraction of γ near 0", nearZeroFractions, { color: getColor("pick"), dash: "dot" }));
  }
  return traces;
}

function renderCurves(curves) {
  const stages = listStages(curves);
  const createLayout = () => Object.fromEntries(stages.map(({ axisKey, axis }) => [axisKey, structuredClone(axis)]));
  renderFigure($("#losses"), stages.map(buildLossTrace), { ...createLayout(), showlegend: false });
  renderFigure($("#scores"), stages.flatMap(buildScoreTraces), createLayout());
}
