// DOM helpers. User-provided strings are inserted as text nodes, never as markup.

const $ = (selector) => document.querySelector(selector);
const getColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function fillTable(table, headers, cellRows) {
  const createRow = (tag, cells) => createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, cell)));
  table.replaceChildren(
    createElement("thead", {}, createRow("th", headers)),
    createElement("tbody", {}, ...cellRows.map((cells) => createRow("td", cells))),
  );
}

// Show each of `messages` as a paragraph of `node`, omitting empty ones. `node` is hidden if none remains.
function renderMessages(node, messages) {
  node.replaceChildren(...messages.filter(Boolean).map((message) => createElement("p", {}, message)));
  node.hidden = !node.childElementCount;
}

// Mark the button of `group` whose value is `value` as pressed.
function setPressedButton(group, value) {
  for (const button of group.querySelectorAll("button")) button.ariaPressed = String(button.value === value);
}

// Make the buttons of `group` mutually exclusive. `onChange` receives the value of the pressed one.
function bindButtonGroup(group, onChange) {
  for (const button of group.querySelectorAll("button")) {
    button.onclick = () => {
      setPressedButton(group, button.value);
      onChange(button.value);
    };
  }
}
