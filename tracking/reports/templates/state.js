// The rows on the selected target, and the UI state. The state is kept in the URL fragment, so it survives a reload.

const COST_FIELDS = ["latency_ms", "gflops", "params"];
const rowsByTrial = new Map(sweep.rows.map((row) => [row.trial, row]));
const baseline = rowsByTrial.get("base");
const state = {
  target: null,
  // The user's values by limit key. null is a cleared input, and NaN is invalid text.
  overrides: new Map(),
  prefer: null,
  axis: "latency_ms",
  sortKey: "latency_ms",
  isSortDescending: false,
  sortedRows: [],
  classMetric: "ap",
  // The result of `slimsweep pick` for the limits.
  pickedRow: undefined,
  // The row in the detail view.
  selectedRow: undefined,
  // Whether a slider is being dragged or a key is repeating. Slow updates are deferred until that ends.
  isInputHeld: false,
};

const isMeasured = (row) => row.status === "complete" && ["map50_95", ...COST_FIELDS].every((field) => row[field] != null);
const isDraft = (row) => sweep.details[row.trial].isDraft;
const isConverted = (row) => row.score_precision != null && row.score_precision !== "fp32";
const hasTestScores = () => sweep.rows.some((row) => row.test_map50_95 != null);
const formatInputShape = (row) => (row.input_height ? `${row.input_height}×${row.input_width}` : null);
const countPixels = (row) => (row.input_height ? row.input_height * row.input_width : null);
// Both are in the order of `ResultsTable.measured`: ascending latency, then descending accuracy.
let eligibleRows = [];
let referenceRows = [];

function setTarget(target) {
  state.target = target;
  sweep.rows.forEach((row, index) => {
    for (const [field, values] of Object.entries(target.columns)) row[field] = values[index];
  });
  const sortedRows = sweep.rows.filter(isEligible).sort((a, b) => a.latency_ms - b.latency_ms || b.map50_95 - a.map50_95);
  eligibleRows = sortedRows.filter((row) => !row.reference);
  referenceRows = sortedRows.filter((row) => row.reference);
}

// Load `state` from the URL fragment, ignoring invalid values. Return the fragment's parameters.
function restoreState() {
  const params = new URLSearchParams(location.hash.slice(1));
  const savedTarget = sweep.targets.find(({ name }) => name === params.get("target"));
  const firstMeasuredTarget = sweep.targets.find(({ columns }) => columns.latency_ms.some((value) => value != null));
  setTarget(savedTarget ?? firstMeasuredTarget ?? sweep.targets[0]);
  for (const limit of [...listLimits(), CONF_CONTROL]) {
    const value = params.has(limit.key) ? parseLimit(limit, params.get(limit.key)) : NaN;
    if (!Number.isNaN(value)) state.overrides.set(limit.key, value);
  }
  if (["speed", "accuracy"].includes(params.get("prefer"))) state.prefer = params.get("prefer");
  if (COST_FIELDS.includes(params.get("axis"))) state.axis = params.get("axis");
  state.sortKey = params.get("sort") ?? state.sortKey;
  state.isSortDescending = params.has("descending");
  return params;
}

// Browsers limit the rate of history updates, and deny them in the sandboxed iframe that MLflow uses.
function saveState(extraParams = {}) {
  if (state.isInputHeld || window !== top) return;
  const params = new URLSearchParams({ target: state.target.name, axis: state.axis, sort: state.sortKey, ...extraParams });
  if (state.isSortDescending) params.set("descending", "");
  if (state.prefer) params.set("prefer", state.prefer);
  if (state.selectedRow && state.selectedRow !== state.pickedRow) params.set("trial", state.selectedRow.trial);
  for (const [key, value] of state.overrides) params.set(key, value ?? "");
  history.replaceState(null, "", `#${params}`);
}
