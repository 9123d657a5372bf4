// The recommended model: its summary, the reason for it, its comparison with the baseline and its warnings.

const GUARD_RULE = "the default guard on classes and object sizes";

const describeLimit = (limit) => (limit === GUARD_LIMIT ? GUARD_RULE : formatLimitFlag(limit));

function describeViolatedValue(row, { limit, value, comparisonIndex }) {
  if (comparisonIndex === undefined) return `it has ${limit.describeValue(value)}`;
  const drop = limit === CLASS_DROP_LIMIT ? `, by ${formatDrop(value)}` : "";
  return `its ${describeComparison(row, comparisonIndex)}${drop}`;
}

// Return one sentence for each limit that `row` violates.
function describeViolations(row) {
  if (row.profile_violation) return [`${row.label} violates the profile of ${state.target.name}. ${row.profile_violation}`];
  if (!canSelectModel() || !isMeasured(row)) return [];
  return createViolationFinder()(row).map(
    (violation) => `${row.label} does not meet ${describeLimit(violation.limit)}: ${describeViolatedValue(row, violation)}.`,
  );
}

// Name the limits that none of `rows` meets, and the closest row. Each row must violate some limit.
function describeUnmetLimits(rows, subject) {
  const findViolations = createViolationFinder();
  const violationLists = rows.map(findViolations);
  const violatedLimits = [...new Set(violationLists.flat().map(({ limit }) => limit))];
  const unmetLimits = violatedLimits.filter((limit) => violationLists.every((list) => list.some((violation) => violation.limit === limit)));
  const limits = unmetLimits.length ? unmetLimits : violatedLimits;
  const computeExcess = ({ limit, bound, value }) => {
    if (value == null) return Number.MAX_SAFE_INTEGER;
    // The guard's bound is only the drop that the other limits accept.
    return limit === GUARD_LIMIT ? value : Math.abs(value - bound) / (bound || sweep.defaultMapDrop);
  };
  const candidates = rows.map((row, index) => {
    const violations = violationLists[index].filter(({ limit }) => limits.includes(limit));
    return { row, violations, excess: violations.reduce((sum, violation) => sum + computeExcess(violation), 0) };
  });
  const { row, violations } = candidates.reduce((closest, other) => (other.excess < closest.excess ? other : closest));
  const rules = limits.map(describeLimit).join(" and ") + (unmetLimits.length ? "" : " together");
  const values = violations.map((violation) => describeViolatedValue(row, violation)).join(", and ");
  return `No ${subject} meets ${rules}. The closest is ${row.trial}: ${values}.`;
}

function describeMissingPick() {
  const limit = findInvalidLimit();
  if (limit?.scale === "conf") {
    const [first, second] = sweep.thresholds;
    return `${limit.label} must be one of its slider's values: ${first}, ${second}, … ${sweep.thresholds.at(-1)}.`;
  }
  if (limit) return `${limit.label} must be a number ${limit.scale === "cost" ? "above 0" : "from 0 to 1"}.`;
  if (!canSelectModel()) return "The base model has no score yet.";
  if (!eligibleRows.length) return `No model has a latency measurement on ${state.target.name}.`;
  return describeUnmetLimits(eligibleRows, "model");
}

const countProfileViolations = () => sweep.rows.filter((row) => row.status === "complete" && row.profile_violation).length;

function describeBaselinePick() {
  const optimizedRows = eligibleRows.filter((row) => row !== baseline);
  if (!optimizedRows.length && countProfileViolations()) return "No optimized model with a latency measurement meets the target's profile.";
  if (!optimizedRows.length) return `No optimized model has a latency measurement on ${state.target.name} yet.`;
  const isSpeed = getPreference() === "speed";
  const rankedRows = rankModels();
  const preferredRows = rankedRows.slice(0, rankedRows.indexOf(baseline));
  if (preferredRows.length) return describeUnmetLimits(preferredRows, isSpeed ? "faster model" : "more accurate model");
  return `No optimized model is ${isSpeed ? `faster on ${state.target.name}` : "more accurate"} so far.`;
}

function describeOptimizedPick(row) {
  const sentences = [`The ${getPreference() === "speed" ? "fastest" : "most accurate"} model on ${state.target.name} within these limits.`];
  if (row.is_resized) sentences.push("It is the base model at another input shape.");
  if (row.map_drop_noise) sentences.push(`Its drop on val has a standard error of ±${formatScore(row.map_drop_noise)}.`);
  if (isDraft(row)) sentences.push("It is a draft, and should improve with --finetune-epochs.");
  return sentences.join(" ");
}

// `row` is undefined if there is no pick.
function describePick(row) {
  const sentences = [];
  if (!row) {
    sentences.push(describeMissingPick());
  } else {
    sentences.push(row === baseline ? describeBaselinePick() : describeOptimizedPick(row));
    const findViolations = createViolationFinder();
    const reference = referenceRows.find((other) => other.latency_ms < row.latency_ms && !findViolations(other).length);
    if (reference) sentences.push(`The reference ${reference.label} also satisfies them, and is ${reference.speedup.toFixed(1)}× as fast.`);
  }
  if (countProfileViolations()) sentences.push(`Models excluded by this target's profile: ${countProfileViolations()}.`);
  const unmeasuredCount = sweep.rows.filter((other) => other.status === "complete" && !other.reference && other.latency_ms == null).length;
  if (unmeasuredCount) sentences.push(`Models excluded because they have no latency measurement on this target: ${unmeasuredCount}.`);
  return sentences.join(" ");
}

function createPickSummary(row) {
  if (!row) return ["No pick"];
  if (row === baseline) return ["Keep the ", createElement("b", {}, "base model")];
  return [createElement("b", {}, row.trial), `, ${row.speedup.toFixed(1)}× as fast`];
}

// Name the model that would be the pick without the default guard, if there is one.
function describeGuardedModel(pick) {
  const findViolations = createViolationFinder();
  const row = rankModels().find((other) => findViolations(other).every(({ limit }) => limit === GUARD_LIMIT));
  if (row === pick || pick === baseline) return null;
  const [violation] = findViolations(row);
  return `${row.trial} is excluded by ${GUARD_RULE}: ${describeViolatedValue(row, violation)}. To accept that, set a max drop of any class.`;
}

// List the reasons why `slimsweep release` would or may refuse `row`.
function listReleaseWarnings(row) {
  const warnings = [];
  const maxDrop = getLimitValue(MAP_DROP_LIMIT);
  if (row.test_map_drop_noise != null && row.test_map_drop - sweep.maxTestStandardErrors * row.test_map_drop_noise > maxDrop) {
    warnings.push(
      `The release will be refused: the drop on test, ${formatDrop(row.test_map_drop)} ± ${formatScore(row.test_map_drop_noise)}, ` +
        `exceeds ${formatLimitFlag(MAP_DROP_LIMIT)} by more than noise.`,
    );
  }
  for (const limit of listLimits().filter(({ target }) => target === state.target)) {
    const safeLimit = sweep.latencyMarginFactor * limit.getValue(row);
    if (safeLimit > getLimitValue(limit)) {
      warnings.push(
        `The release may be refused: it measures the latency again, and ${formatLimitFlag(limit)} is within ` +
          `${formatPercent(sweep.latencyMarginFactor - 1)} of this model's. A limit of ${formatCost(safeLimit)} allows for noise.`,
      );
    }
  }
  return warnings;
}

function listPickWarnings(row) {
  return [
    ...listReleaseWarnings(row),
    describeGuardedModel(row),
    row.classRegressions,
    row.latency_disturbed && "Other load disturbed the latency measurement, so it is an upper bound.",
    state.target.notice,
  ];
}

// `row` is undefined if there is no pick.
function renderPick(row) {
  $("#comparison").hidden = $("#release").hidden = !row;
  $("#pick-summary").replaceChildren(...createPickSummary(row));
  $("#pick-preview").replaceChildren(...createPickSummary(row));
  $("#pick-reason").textContent = describePick(row);
  renderMessages($("#pick-note"), row ? listPickWarnings(row) : []);
  if (!row) return;
  renderComparison(row);
  renderReleaseCommand(row);
}

// The baseline's accuracy is in fp32, as in every drop. Its latency is in the target's precision.
function renderComparison(row) {
  const precision = isConverted(row) ? `, fp32 → ${row.score_precision}` : "";
  const cellRows = [[`${sweep.metric}, val${precision}`, formatScore(baseline.float_map50_95), formatScore(row.map50_95), formatDropAsChange(row.map_drop)]];
  if (row.test_map_drop != null) {
    const baselineScore = row.test_map50_95 + row.test_map_drop;
    cellRows.push([`${sweep.metric}, test`, formatScore(baselineScore), formatScore(row.test_map50_95), formatDropAsChange(row.test_map_drop)]);
  }
  const addClassMean = (label, getValue) => {
    const [before, after] = [baselineEvaluation, getEvaluation(row)].map((evaluation) => computeClassMean(evaluation, getValue));
    cellRows.push([label + formatConfSuffix(), formatRate(before), formatRate(after), formatChange(after - before, RATE_DECIMALS)]);
  };
  const addCost = (label, field, format) => {
    const change = row[field] == null ? undefined : divide(row[field] - baseline[field], baseline[field]);
    cellRows.push([label, format(baseline[field]), format(row[field]), formatRelativeChange(change)]);
  };
  if (sweep.hasCounts) {
    addClassMean("Recall", getClassRecall);
    addClassMean("Precision", getClassPrecision);
  }
  addCost(`Median ms, ${state.target.name}`, "latency_ms", formatCost);
  addCost(`p95 ms, ${state.target.name}`, "latency_p95_ms", formatCost);
  cellRows.push(["Input, px", formatInputShape(baseline), formatInputShape(row), formatRelativeChange(countPixels(row) / countPixels(baseline) - 1)]);
  addCost("GFLOPs", "gflops", formatCost);
  addCost("Parameters", "params", formatCount);
  const columnCount = row === baseline && !isConverted(row) ? 2 : 4;
  const headers = ["", "base", row.is_resized ? "resized" : row.trial, "change"];
  fillTable($("#comparison"), headers.slice(0, columnCount), cellRows.map((cells) => cells.slice(0, columnCount)));
}
