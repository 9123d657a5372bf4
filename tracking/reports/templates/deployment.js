// Per-class and per-size results at the selected confidence threshold.
//
// An item of `sweep.evaluations` has:
// - `aps`: each class's AP.
// - `counts`: Base64 varints. For each threshold, the true positives by class and by size, then the false
//   positives by class, as differences from the next higher threshold. A model of slimsweep 0.1.0 has none.
// - `drops`: for each threshold, the largest drop of a class, of a guarded class and of a guarded size. Each is
//   [drop, comparison index] or null. Without `counts`, there is one item for all thresholds.

const CLASS_COUNT = sweep.classes.length;
const COUNT_COLUMNS = 2 * CLASS_COUNT + sweep.sizes.length;
const decodedCounts = new Map();
const baselineEvaluation = sweep.evaluations[sweep.baselineEvaluationIndex];

const getEvaluation = (row) => sweep.evaluations[row.evaluationIndex];
// The sweep's threshold applies while the input is invalid.
const getConf = () => state.overrides.get("conf") || state.target.limits.conf;
const getThresholdIndex = () => sweep.thresholds.indexOf(getConf());

function decodeCounts(text) {
  const bytes = atob(text);
  const counts = new Uint32Array(sweep.thresholds.length * COUNT_COLUMNS);
  for (let offset = 0, index = 0, shift = 0; offset < bytes.length; offset++) {
    const byte = bytes.charCodeAt(offset);
    counts[index] += (byte & 0x7f) * 2 ** shift;
    shift += 7;
    if (byte < 0x80) {
      shift = 0;
      index++;
    }
  }
  for (let index = counts.length - COUNT_COLUMNS - 1; index >= 0; index--) counts[index] += counts[index + COUNT_COLUMNS];
  return counts;
}

function getCount(evaluation, column) {
  if (!evaluation?.counts) return undefined;
  if (!decodedCounts.has(evaluation)) decodedCounts.set(evaluation, decodeCounts(evaluation.counts));
  return decodedCounts.get(evaluation)[getThresholdIndex() * COUNT_COLUMNS + column];
}

// Return undefined unless the quotient is finite.
function divide(numerator, denominator) {
  const quotient = numerator / denominator;
  return Number.isFinite(quotient) ? quotient : undefined;
}

const getClassAp = (evaluation, index) => evaluation?.aps[index] ?? undefined;
const getClassRecall = (evaluation, index) => divide(getCount(evaluation, index), sweep.classes[index][1]);
const getSizeRecall = (evaluation, index) => divide(getCount(evaluation, CLASS_COUNT + index), sweep.sizes[index][1]);

function getClassPrecision(evaluation, index) {
  const truePositives = getCount(evaluation, index);
  return divide(truePositives, truePositives + getCount(evaluation, COUNT_COLUMNS - CLASS_COUNT + index));
}

// Return the mean of `getValue` over the classes. As in `DeploymentMetrics`, an undefined value counts as 0.
function computeClassMean(evaluation, getValue) {
  if (!evaluation?.counts) return undefined;
  const sum = sweep.classes.reduce((total, _, index) => total + (getValue(evaluation, index) ?? 0), 0);
  return Number((sum / CLASS_COUNT).toFixed(9));
}

function getLargestDrops(row) {
  const drops = getEvaluation(row)?.drops ?? [];
  const [anyClass, guardedClass, guardedSize] = drops[drops.length > 1 ? getThresholdIndex() : 0] ?? [];
  return { anyClass, guardedClass, guardedSize };
}

// Describe the drop that has the comparison index `index`: class APs, then class recalls, then size recalls.
function describeComparison(row, index) {
  const isSize = index >= 2 * CLASS_COUNT;
  const groupIndex = isSize ? index - 2 * CLASS_COUNT : index % CLASS_COUNT;
  const [name, objectCount] = (isSize ? sweep.sizes : sweep.classes)[groupIndex];
  const isAp = index < CLASS_COUNT;
  const getRecall = isSize ? getSizeRecall : getClassRecall;
  const [before, after] = [baselineEvaluation, getEvaluation(row)].map((evaluation) => (isAp ? getClassAp : getRecall)(evaluation, groupIndex));
  const group = `${name}${isSize ? " objects" : ""}${objectCount ? ` (${objectCount} in val)` : ""}`;
  return `${isAp ? "AP" : "recall"} falls from ${formatRate(before)} to ${formatRate(after)} for ${group}`;
}
