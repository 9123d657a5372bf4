// The command that releases the pick.

let sweepDirectory = sweep.directory;

const quoteForShell = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

// `--trial` fixes the model while a running sweep adds others. The limits apply to the exported files.
function listReleaseFlags(row) {
  const flags = [`--trial ${quoteForShell(row.trial)}`];
  if (row === baseline) flags.push("--allow-base");
  if (state.target !== sweep.targets[0]) flags.push(`--target ${quoteForShell(state.target.name)}`);
  if (sweep.needsTrust) flags.push("--trust-model");
  return [...flags, ...listLimitFlags(), "--out release"];
}

function renderReleaseCommand(row) {
  const flagNodes = listReleaseFlags(row).flatMap((flag) => [" ", createElement("span", { className: "flag" }, flag)]);
  $("#command").replaceChildren(`slimsweep release ${quoteForShell(sweepDirectory)}`, ...flagNodes);
  // The button is a live region, so an unchanged label is not rewritten.
  if ($("#copy").textContent !== "Copy") $("#copy").textContent = "Copy";
}

function copyReleaseCommand() {
  // The Clipboard API is blocked in the iframe in which MLflow displays this page.
  getSelection().selectAllChildren($("#command"));
  if (document.execCommand("copy")) $("#copy").textContent = "Copied";
}

// If the sweep's directory has moved since this page was written, use its new path and call `onMove`.
// A page that was copied alone has no `sweep.json` beside it, and keeps the recorded path.
function detectMovedDirectory(onMove) {
  if (location.protocol !== "file:" || location.host) return;
  const directory = decodeURIComponent(location.pathname).replace(/\/[^/]*$/, "");
  if (directory === sweep.localDirectory) return;
  // A local page cannot read a file, but a preload reports whether it exists.
  const onload = () => {
    sweepDirectory = directory;
    onMove();
  };
  document.head.append(createElement("link", { rel: "preload", as: "style", href: "sweep.json", onload }));
}
