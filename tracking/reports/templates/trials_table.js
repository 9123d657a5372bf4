// The sortable table of trials.

const rowElements = new Map();

function highlightTrialRows() {
  for (const [row, rowElement] of rowElements) {
    rowElement.classList.toggle("picked", row === state.pickedRow);
    rowElement.classList.toggle("selected", row === state.selectedRow);
    rowElement.ariaCurrent = row === state.selectedRow ? "true" : null;
  }
}

function getStatusLabel(row) {
  if (row.status !== "complete") return row.status;
  if (row.profile_violation) return "violates profile";
  if (row.latency_ms == null) return "no latency";
  if (row.reference) return "reference";
  let label = "dominated";
  if (row.pareto) label = "Pareto front";
  else if (row.map50_95 == null) label = "no score";
  return isDraft(row) ? `${label}, draft` : label;
}

// Return the columns of the results, which the detail view lists too. A narrow screen omits the optional ones.
function listResultColumns() {
  const createColumn = (header, key, format, options) => ({ header, key, format, getValue: (row) => row[key], ...options });
  const optional = { isOptional: true };
  const columns = [
    { header: "Status", key: "status", format: String, getValue: getStatusLabel, ...optional },
    createColumn(`${sweep.metric}\nval`, "map50_95", formatScore),
    {
      header: "Change",
      key: "map_drop",
      format: withPlaceholder((change) => formatDropAsChange(-change)),
      getValue: (row) => (row === baseline || row.map_drop == null ? null : -row.map_drop),
    },
  ];
  if (hasTestScores()) columns.push(createColumn(`${sweep.metric}\ntest`, "test_map50_95", formatScore, optional));
  return [
    ...columns,
    createColumn(`Latency, ms\n${state.target.name}`, "latency_ms", formatCost),
    createColumn("p95, ms", "latency_p95_ms", formatCost, optional),
    createColumn("Speedup", "speedup", formatSpeedup),
    { header: "Input", key: "input", format: withPlaceholder(String), getValue: formatInputShape, getSortValue: countPixels, ...optional },
    createColumn("GFLOPs", "gflops", formatCost, optional),
    createColumn("Parameters", "params", formatCount, optional),
  ];
}

function listColumns() {
  const isVarying = (name) => new Set(sweep.rows.map((row) => row.settings[name]).filter((value) => value != null)).size > 1;
  const createSettingColumn = (name) => ({
    header: name,
    key: `settings.${name}`,
    format: formatSetting,
    getValue: (row) => row.settings[name],
    isOptional: true,
  });
  return [
    { header: "Trial", key: "label", format: String, getValue: (row) => row.label },
    ...listResultColumns(),
    { header: "Removed", key: "ratio_reached", format: formatPercent, getValue: (row) => row.ratio_reached, isOptional: true },
    ...sweep.settings.filter(isVarying).map(createSettingColumn),
  ];
}

// `onSelect` receives the row that the user activates.
function renderTrialsTable(onSelect) {
  const columns = listColumns();
  const table = $("#trials");
  const createSortButton = (column, index) => {
    const onclick = () => {
      state.isSortDescending = state.sortKey === column.key && !state.isSortDescending;
      state.sortKey = column.key;
      sortTrialsTable(columns);
      saveState();
    };
    return createElement("button", { type: "button", id: `sort-${index}`, onclick }, column.header);
  };
  fillTable(
    table,
    columns.map(createSortButton),
    sweep.rows.map((row) => columns.map(({ format, getValue }) => format(getValue(row)))),
  );
  for (const { cells } of table.rows) {
    columns.forEach(({ isOptional }, index) => cells[index].classList.toggle("optional", Boolean(isOptional)));
  }
  [...table.tBodies[0].rows].forEach((rowElement, index) => {
    const row = sweep.rows[index];
    rowElements.set(row, rowElement);
    rowElement.id = `row-${row.trial}`;
    rowElement.classList.toggle("pareto", Boolean(row.pareto));
    rowElement.classList.toggle("reference", Boolean(row.reference));
    rowElement.cells[1].classList.add(row.status);
    rowElement.tabIndex = 0;
    rowElement.onclick = () => onSelect(row);
    rowElement.addEventListener("keydown", (event) => {
      if (event.key === "Enter") onSelect(row);
    });
  });
  sortTrialsTable(columns);
}

// Sort by the column `state.sortKey`. Missing values sort last in both directions.
function sortTrialsTable(columns) {
  const column = columns.find(({ key }) => key === state.sortKey) ?? columns[0];
  const getSortValue = column.getSortValue ?? column.getValue;
  const direction = state.isSortDescending ? "descending" : "ascending";
  [...$("#trials").tHead.rows[0].cells].forEach((cell, index) => {
    cell.ariaSort = columns[index] === column ? direction : null;
  });
  const collator = new Intl.Collator("en", { numeric: true });
  const compareValues = (a, b) => {
    if (a == null || b == null) return Number(a == null) - Number(b == null);
    const order = typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b);
    return state.isSortDescending ? -order : order;
  };
  state.sortedRows = sweep.rows.toSorted((a, b) => compareValues(getSortValue(a), getSortValue(b)));
  $("#trials").tBodies[0].append(...state.sortedRows.map((row) => rowElements.get(row)));
}
