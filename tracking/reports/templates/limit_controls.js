// A text input and a slider for each limit, and for the confidence threshold.

const COST_SLIDER_STEPS = 100;
// One function per control, which updates it from `state`.
let controlUpdaters = [];

const listFractions = (first, last, denominator) => Array.from({ length: last - first + 1 }, (_, index) => (first + index) / denominator);

// Return the values of the slider's positions, in ascending order. null clears the limit.
function listSliderValues(limit) {
  switch (limit.scale) {
    case "mapDrop":
      return [...listFractions(0, 100, 1000), 0.15, 0.2, 0.3, 0.5, 1];
    case "classDrop":
      return [...listFractions(0, 100, 100), null];
    case "recall":
      return [null, ...listFractions(1, 100, 100)];
    case "conf":
      return sweep.thresholds;
    default: {
      const costs = listCosts(limit);
      if (!costs.length) return [null];
      const [min, max] = [Math.min(...costs), Math.max(...costs)];
      const positions = listFractions(0, COST_SLIDER_STEPS - 1, COST_SLIDER_STEPS - 1);
      return [...new Set(positions.map((position) => roundUpCost(min * (max / min) ** position))), null];
    }
  }
}

// Return the position of the first slider value that is at least `value`, or of the largest one.
function findSliderPosition(sliderValues, value) {
  const position = sliderValues.findIndex((other) => (value === undefined ? other === null : other !== null && other >= value));
  return position >= 0 ? position : sliderValues.length - 1;
}

// Return the slider value after `value` in the direction of an arrow key, or undefined at the end of the range.
function findAdjacentValue(sliderValues, value, isUp) {
  const numbers = sliderValues.filter((other) => other !== null);
  if (value === undefined || Number.isNaN(value)) return sliderValues[0] === null ? numbers[0] : numbers.at(-1);
  return isUp ? numbers.find((other) => other > value) : numbers.findLast((other) => other < value);
}

function formatLimitInput(limit, value) {
  if (value == null || Number.isNaN(value)) return "";
  const isAbbreviated = limit.field === "params" && value >= 1000 && roundUpCost(value) === value;
  return isAbbreviated ? formatCount(value) : String(value);
}

function createLimitControl(limit, onChange) {
  const sliderValues = listSliderValues(limit);
  const slider = createElement("input", { id: `${limit.id}-slider`, type: "range", max: sliderValues.length - 1, ariaLabel: limit.label });
  const textInput = createElement("input", { id: limit.id, type: "text", inputMode: "decimal", autocomplete: "off", spellcheck: false });
  const control = createElement("p", { className: "limit" }, createElement("label", { htmlFor: limit.id }, limit.label), textInput, slider);
  const setValue = (value) => {
    state.overrides.set(limit.key, value);
    textInput.value = formatLimitInput(limit, value);
    onChange();
  };
  textInput.value = formatLimitInput(limit, state.overrides.has(limit.key) ? state.overrides.get(limit.key) : limit.sweepValue);
  slider.oninput = () => setValue(sliderValues[slider.valueAsNumber]);
  textInput.oninput = () => {
    state.overrides.set(limit.key, parseLimit(limit, textInput.value));
    onChange();
  };
  textInput.addEventListener("keydown", (event) => {
    if (event.key !== "ArrowUp" && event.key !== "ArrowDown") return;
    event.preventDefault();
    const value = findAdjacentValue(sliderValues, getDisplayedValue(limit), event.key === "ArrowUp");
    if (value !== undefined) setValue(value);
  });
  controlUpdaters.push(() => {
    const value = getDisplayedValue(limit);
    const text = value === undefined ? (limit.placeholder ?? "any") : formatLimitInput(limit, value);
    textInput.ariaInvalid = String(Number.isNaN(value));
    if (Number.isNaN(value)) return;
    textInput.placeholder = text;
    control.classList.toggle("inactive", value === undefined);
    slider.value = findSliderPosition(sliderValues, value);
    slider.ariaValueText = text;
  });
  return control;
}

// Return the value that a control shows. A cost or recall limit of the sweep that the user cleared is shown as unset.
function getDisplayedValue(limit) {
  return isSweepLimitCleared(limit) && ["cost", "recall"].includes(limit.scale) ? undefined : getLimitValue(limit);
}

function renderLimitControls(onChange) {
  controlUpdaters = [];
  const isMain = (limit) => limit === MAP_DROP_LIMIT || (limit.field === "latency_ms" && limit.target === state.target);
  const isRecall = (limit) => limit.scale === "recall";
  const isSet = (limit) => state.overrides.has(limit.key) || limit.sweepValue != null;
  const isAvailable = (limit) => limit.scale !== "cost" || listCosts(limit).length > 0 || isSet(limit);
  const limits = listLimits().filter(isAvailable);
  const recallLimits = limits.filter(isRecall);
  const otherLimits = limits.filter((limit) => !isMain(limit) && !isRecall(limit));
  if (sweep.hasCounts && sweep.task !== "classify") otherLimits.push(CONF_CONTROL);
  const createControls = (group) => group.map((limit) => createLimitControl(limit, onChange));
  $("#main-limits").replaceChildren(...createControls(limits.filter(isMain)));
  $("#more-limits .limit-list").replaceChildren(...createControls(otherLimits));
  $("#recall-limits").replaceChildren(...createControls(recallLimits.filter(isSet)));

  const addableLimits = recallLimits.filter((limit) => !isSet(limit));
  $("#recall-class").replaceChildren(...addableLimits.map(({ subject }) => createElement("option", {}, subject)));
  $("#recall-control").hidden = !sweep.hasCounts || !addableLimits.length;
  $("#add-recall").onclick = () => {
    const limit = addableLimits[$("#recall-class").selectedIndex];
    state.overrides.set(limit.key, null);
    renderLimitControls(onChange);
    onChange();
    document.getElementById(limit.id).focus();
  };
}

function updateLimitControls() {
  for (const update of controlUpdaters) update();
  setPressedButton($("#prefer"), getPreference());
  const mainIds = [...$("#main-limits").querySelectorAll("input")].map(({ id }) => id);
  const setCount = listLimits().filter((limit) => !mainIds.includes(limit.id) && getDisplayedValue(limit) !== undefined).length;
  $("#more-limits-toggle").textContent = setCount ? `More limits (${setCount} set)` : "More limits";
}
