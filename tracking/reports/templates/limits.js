// The limits and the pick. The rules are those of `tracking/analysis/violations.py` and `selection.py`.
//
// A limit has a `key` in `state.overrides`, the `id` of its input, a `label`, a `flag` with an optional
// `subject`, the `scale` of its slider, and the sweep's own `sweepValue`.

const MAP_DROP_LIMIT = {
  key: "map_drop",
  id: "map_drop",
  label: `Max drop in ${sweep.metric}`,
  flag: "--max-map-drop",
  scale: "mapDrop",
  sweepValue: sweep.targets[0].limits.max_map_drop,
  getValue: (row) => row.map_drop,
  describeValue: (value) => `a drop of ${formatDrop(value)}`,
};
const CLASS_DROP_LIMIT = {
  key: "class_drop",
  id: "class_drop",
  label: "Max drop of any class",
  flag: "--max-class-drop",
  scale: "classDrop",
  placeholder: "guard",
  sweepValue: sweep.targets[0].limits.max_class_drop,
  isPerClass: true,
};
const GUARD_LIMIT = { isPerClass: true };
const CONF_CONTROL = {
  key: "conf",
  id: "conf",
  label: "Confidence threshold",
  flag: "--conf",
  scale: "conf",
  sweepValue: sweep.targets[0].limits.conf,
};
const rowIndices = new Map(sweep.rows.map((row, index) => [row, index]));
const limitsByTarget = new Map();

function createLatencyLimit(field, target, targetIndex) {
  const isP95 = field === "latency_p95_ms";
  const statistic = isP95 ? "p95" : "latency";
  return {
    key: `${field}:${target.name}`,
    id: target === state.target ? field : `${field}-${targetIndex}`,
    label: `Max ${statistic}${sweep.targets.length > 1 ? ` on ${target.name}` : ""}, ms`,
    flag: isP95 ? "--max-latency-p95-ms" : "--max-latency-ms",
    subject: target.name,
    scale: "cost",
    field,
    target,
    sweepValue: new Map(state.target.limits[`max_${field}`]).get(target.name),
    getValue: (row) => target.columns[field][rowIndices.get(row)],
    describeValue: (value) => `${value == null ? `no measured ${statistic}` : `a ${statistic} of ${formatCost(value)} ms`} on ${target.name}`,
  };
}

function createSizeLimit(field, unit, format) {
  return {
    key: field,
    id: field,
    label: `Max ${unit}`,
    flag: `--max-${field}`,
    scale: "cost",
    field,
    sweepValue: state.target.limits[`max_${field}`],
    getValue: (row) => row[field],
    describeValue: (value) => `${format(value)} ${unit}`,
  };
}

function createRecallLimit([name], index) {
  return {
    key: `recall:${name}`,
    id: `recall-${index}`,
    label: `Min recall of ${name}`,
    flag: "--min-recall",
    subject: name,
    scale: "recall",
    isPerClass: true,
    sweepValue: new Map(state.target.limits.min_recall).get(name),
    getValue: (row) => getClassRecall(getEvaluation(row), index),
    describeValue: (value) => `${value == null ? "no measured recall" : `a recall of ${formatRate(value)}`} for ${name}`,
  };
}

// Return every limit that can be set. The list depends on the target, as the sweep's latency limits do.
function listLimits() {
  if (!limitsByTarget.has(state.target)) {
    limitsByTarget.set(state.target, [
      MAP_DROP_LIMIT,
      ...["latency_ms", "latency_p95_ms"].flatMap((field) => sweep.targets.map((target, index) => createLatencyLimit(field, target, index))),
      createSizeLimit("gflops", "GFLOPs", formatCost),
      createSizeLimit("params", "parameters", formatCount),
      CLASS_DROP_LIMIT,
      ...sweep.classes.map(createRecallLimit),
    ]);
  }
  return limitsByTarget.get(state.target);
}

const listCosts = (limit) => eligibleRows.map(limit.getValue).filter((value) => value != null);

// Return the value of `text`, null if `text` is blank, or NaN if `limit` does not accept it.
function parseLimit(limit, text) {
  if (!text.trim()) return null;
  const value = parseNumber(text, { isCount: limit.field === "params" });
  if (limit.scale === "conf") return sweep.thresholds.includes(value) ? value : NaN;
  const isValid = limit.scale === "cost" ? value > 0 && Number.isFinite(value) : value <= 1;
  return isValid ? value : NaN;
}

const findInvalidLimit = () => [...listLimits(), CONF_CONTROL].find(({ key }) => Number.isNaN(state.overrides.get(key)));
const isSweepLimitCleared = (limit) => state.overrides.get(limit.key) === null && limit.sweepValue != null;

// Return the value of the flag for `limit`, or undefined if it needs none. A flag cannot unset a limit of the
// sweep, so a cleared one has a value that every model satisfies.
function getExplicitValue(limit) {
  if (!isSweepLimitCleared(limit)) return state.overrides.get(limit.key) ?? limit.sweepValue ?? undefined;
  if (limit.scale === "cost") return roundUpCost(2 * Math.max(limit.sweepValue, ...listCosts(limit)));
  return { mapDrop: 1, classDrop: 1, recall: 0, conf: limit.sweepValue }[limit.scale];
}

const hasCostLimit = () => listLimits().some((limit) => limit.scale === "cost" && !isSweepLimitCleared(limit) && getExplicitValue(limit) !== undefined);

// Return the value that applies, or undefined if `limit` is not set and has no default.
function getLimitValue(limit) {
  const value = getExplicitValue(limit);
  return limit === MAP_DROP_LIMIT && value === undefined && !hasCostLimit() ? sweep.defaultMapDrop : value;
}

function getPreference() {
  return state.prefer ?? state.target.limits.prefer ?? (getLimitValue(MAP_DROP_LIMIT) === undefined ? "accuracy" : "speed");
}

// The target's profile is the one limit that the page has no control for.
const isEligible = (row) => isMeasured(row) && !row.profile_violation;

// Return a function that lists a row's violations of the current limits, as { limit, bound, value }.
// A violation of a class or size rule also has the `comparisonIndex` of its drop.
function createViolationFinder() {
  const bounds = listLimits()
    .filter((limit) => limit !== CLASS_DROP_LIMIT)
    .map((limit) => [limit, getLimitValue(limit)])
    .filter(([, bound]) => bound !== undefined);
  const maxClassDrop = getLimitValue(CLASS_DROP_LIMIT);
  const acceptedDrop = Math.max(getLimitValue(MAP_DROP_LIMIT) ?? 0, maxClassDrop ?? 0);
  return (row) => {
    const violations = [];
    for (const [limit, bound] of bounds) {
      const value = limit.getValue(row);
      const isSatisfied = limit.scale === "recall" ? (value ?? 0) >= bound : value != null && value <= bound;
      if (!isSatisfied) violations.push({ limit, bound, value });
    }
    const checkDrop = (limit, bound, drop) => {
      if (drop && drop[0] > bound) violations.push({ limit, bound, value: drop[0], comparisonIndex: drop[1] });
    };
    const { anyClass, guardedClass, guardedSize } = getLargestDrops(row);
    if (maxClassDrop === undefined) checkDrop(GUARD_LIMIT, acceptedDrop, guardedClass);
    else checkDrop(CLASS_DROP_LIMIT, maxClassDrop, anyClass);
    checkDrop(GUARD_LIMIT, acceptedDrop, guardedSize);
    return violations;
  };
}

const canSelectModel = () => !sweep.hasInvalidBaseline && !findInvalidLimit() && baseline?.map_drop != null;
const rankModels = () => (getPreference() === "speed" ? eligibleRows : eligibleRows.toSorted((a, b) => b.map50_95 - a.map50_95));

// Return the row that `slimsweep pick` selects, or undefined if it fails.
function selectModel() {
  if (!canSelectModel()) return undefined;
  const findViolations = createViolationFinder();
  return rankModels().find((row) => !findViolations(row).length);
}

// Return the flag that sets `limit` to its value. A latency limit names its target if another one is limited.
function formatLimitFlag(limit) {
  const isOtherTargetLimited = (other) => other.field === limit.field && other.target !== state.target && getLimitValue(other) !== undefined;
  const hasSubject = limit.target ? listLimits().some(isOtherTargetLimited) : limit.subject !== undefined;
  return `${limit.flag} ${quoteForShell(`${hasSubject ? `${limit.subject}=` : ""}${getLimitValue(limit)}`)}`;
}

// Return the flags with which `slimsweep pick` selects the same model as this page.
function listLimitFlags() {
  const flags = listLimits().filter((limit) => getLimitValue(limit) !== undefined).map(formatLimitFlag);
  if (getConf() !== CONF_CONTROL.sweepValue) flags.push(formatLimitFlag(CONF_CONTROL));
  if (state.prefer) flags.push(`--prefer ${state.prefer}`);
  return flags;
}
