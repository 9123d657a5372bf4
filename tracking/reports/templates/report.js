// The entry point: event handlers, the initial render and automatic reloading.

const IDLE_RELOAD_DELAY_MS = 30_000;
const MAX_POINTS_DRAWN_DURING_INPUT = 200;
const hasOverview = Boolean($("#pareto-chart"));
// The row whose charts are drawn. It lags behind `state.selectedRow` while an input is held.
let drawnRow;
// The focus and the scroll position from before the detail view was opened.
let detailOrigin;

function updatePick() {
  const pickedRow = selectModel();
  if (pickedRow && pickedRow !== state.pickedRow) state.selectedRow = pickedRow;
  state.selectedRow ??= eligibleRows[0] ?? sweep.rows[0];
  state.pickedRow = pickedRow;
  if (hasOverview) {
    updateLimitControls();
    renderPick(pickedRow);
    renderGain(pickedRow);
  }
  renderSelection();
}

function renderSelection() {
  const isChartDeferred = state.isInputHeld && eligibleRows.length > MAX_POINTS_DRAWN_DURING_INPUT;
  if (hasOverview && !isChartDeferred) drawParetoChart();
  if (state.isInputHeld) return;
  const row = state.selectedRow;
  highlightTrialRows();
  renderDetailResults(row);
  if (row !== drawnRow) renderDetail(row);
  drawnRow = row;
}

function selectRow(row) {
  state.selectedRow = row;
  renderSelection();
  saveState();
}

function changeLimits() {
  updatePick();
  saveState();
}

function openDetail(row) {
  detailOrigin = { element: document.activeElement, scrollY };
  selectRow(row);
  // The charts of the detail view are drawn in a microtask, and determine how far the page can scroll.
  queueMicrotask(() => $("#detail").scrollIntoView());
  $("#detail-title").focus({ preventScroll: true });
}

// Return to where the detail view was opened from. If that was the table, the selected row gets the focus.
function leaveDetail() {
  const origin = detailOrigin;
  detailOrigin = undefined;
  getSelection().removeAllRanges();
  if (origin) scrollTo({ top: origin.scrollY });
  const isFromTable = !origin || $("#trials").contains(origin.element);
  (isFromTable ? rowElements.get(state.selectedRow) : $("#axes [aria-pressed=true]"))?.focus({ preventScroll: !isFromTable });
}

function selectAdjacentRow(offset) {
  const rows = state.sortedRows;
  selectRow(rows.at((rows.indexOf(state.selectedRow) + offset) % rows.length));
}

function renderTarget() {
  renderTrialsTable(openDetail);
  if (hasOverview) renderLimitControls(changeLimits);
  updatePick();
}

function bindDetailControls() {
  $("#skip-trials").onclick = () => openDetail(state.selectedRow);
  $("#previous-trial").onclick = () => selectAdjacentRow(-1);
  $("#next-trial").onclick = () => selectAdjacentRow(1);
  $("#leave-detail").onclick = leaveDetail;
  $("#detail").addEventListener("keydown", (event) => {
    if (event.key === "Escape") leaveDetail();
  });
  bindButtonGroup($("#class-metrics"), (metric) => {
    state.classMetric = metric;
    renderClassTable(state.selectedRow);
  });
}

function bindOverviewControls() {
  const targetSelect = $("#target");
  targetSelect.append(...sweep.targets.map((target) => createElement("option", { selected: target === state.target }, target.name)));
  $("#target-control").hidden = sweep.targets.length < 2;
  targetSelect.onchange = () => {
    setTarget(sweep.targets[targetSelect.selectedIndex]);
    renderTarget();
    saveState();
  };
  $("#reset").onclick = () => {
    state.overrides.clear();
    state.prefer = null;
    renderLimitControls(changeLimits);
    changeLimits();
  };
  bindButtonGroup($("#prefer"), (preference) => {
    state.prefer = preference;
    changeLimits();
  });
  bindButtonGroup($("#axes"), (axis) => {
    state.axis = axis;
    drawParetoChart();
    saveState();
  });
  setPressedButton($("#axes"), state.axis);
  $("#pareto-chart").on("plotly_click", ({ points }) => openDetail(rowsByTrial.get(points[0].customdata)));
  $("#copy").onclick = copyReleaseCommand;
  trackHeldInput();
}

function trackHeldInput() {
  $("#limits").addEventListener("pointerdown", (event) => {
    state.isInputHeld = event.target.type === "range";
  });
  $("#limits").addEventListener("keydown", (event) => {
    state.isInputHeld = event.repeat;
  }, { capture: true });
  const releaseInput = () => {
    if (!state.isInputHeld) return;
    state.isInputHeld = false;
    selectRow(state.selectedRow);
  };
  for (const eventType of ["pointerup", "pointercancel", "keyup", "blur"]) addEventListener(eventType, releaseInput);
}

// Reload the page after IDLE_RELOAD_DELAY_MS without user input, unless the user has turned that off.
function scheduleReload() {
  const reloadPage = () => {
    if (!$("#auto-reload").checked || state.isInputHeld) return;
    if (state.target) saveState({ focus: document.activeElement.id, tableScroll: $("#trials").parentElement.scrollTop });
    location.reload();
  };
  let timer = setTimeout(reloadPage, IDLE_RELOAD_DELAY_MS);
  const resetTimer = () => {
    clearTimeout(timer);
    timer = setTimeout(reloadPage, IDLE_RELOAD_DELAY_MS);
  };
  for (const eventType of ["pointerdown", "pointerup", "keydown", "wheel"]) addEventListener(eventType, resetTimer, { capture: true, passive: true });
  $("#reload-control").hidden = false;
}

function initializePage() {
  const params = restoreState();
  const focusedId = params.get("focus");
  // The limits are beside the pick on a wide screen, and above it on a narrow one.
  if (hasOverview) $("#more-limits").open = getComputedStyle($("#pick-preview")).display === "none";
  renderTarget();
  bindDetailControls();
  if (hasOverview) bindOverviewControls();
  if (rowsByTrial.has(params.get("trial"))) selectRow(rowsByTrial.get(params.get("trial")));
  $("#trials").parentElement.scrollTop = Number(params.get("tableScroll"));
  const focusedElement = focusedId && document.getElementById(focusedId);
  if (focusedElement) {
    focusedElement.closest(".limit-list")?.closest("details")?.toggleAttribute("open", true);
    focusedElement.focus({ preventScroll: true });
  }
}

if (sweep.rows.length) initializePage();
// MLflow displays a static copy in an iframe, so a reload there would show nothing new.
if (sweep.live && window === top) scheduleReload();
if (hasOverview) detectMovedDirectory(() => renderPick(state.pickedRow));
