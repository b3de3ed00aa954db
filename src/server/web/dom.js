// Helpers that build and update elements, and that use the keyboard, clipboard and downloads.
// Text only ever becomes text nodes: the page never parses a string as HTML.

const SVG = "http://www.w3.org/2000/svg";
const MATHML = "http://www.w3.org/1998/Math/MathML";
const CONFIRMATION_MS = 1500;

export const byId = (id) => document.getElementById(id);

// Creates an element. Strings among `children` become text nodes, and falsy ones are left out.
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

export const button = (label, onclick, className = "button") =>
  make("button", { type: "button", className, onclick }, label);

export function iconButton(icon, label, onclick) {
  const picture = document.createElementNS(SVG, "svg");
  picture.appendChild(document.createElementNS(SVG, "use")).setAttribute("href", `#icon-${icon}`);
  const element = button(picture, onclick, `icon ${icon}`);
  return Object.assign(element, { title: label, ariaLabel: label });
}

// Creates the DOM for a node of tree.js, in the namespace of its future `parent`.
function createNode(node, parent) {
  if (typeof node === "string") return document.createTextNode(node);
  const namespace = node.tag === "math" ? MATHML : parent.namespaceURI;
  const element = document.createElementNS(namespace, node.tag);
  for (const [name, value] of Object.entries(node.attributes)) element.setAttribute(name, value);
  for (const child of node.children) element.append(createNode(child, element));
  return element;
}

const sameKind = (a, b) =>
  a.tag === b.tag && JSON.stringify(a.attributes) === JSON.stringify(b.attributes);

// Makes the children of `parent` from `first` on, which now show `oldNodes`, show `newNodes`. Only
// what differs is changed, so that selections, focus and scroll positions survive.
export function patchChildren(parent, first, oldNodes, newNodes) {
  let current = first;
  newNodes.forEach((node, i) => {
    if (!current) return parent.append(createNode(node, parent));
    const next = current.nextSibling;
    const old = oldNodes[i];
    if (!sameKind(old, node)) current.replaceWith(createNode(node, parent));
    else if (node.tag) patchChildren(current, current.firstChild, old.children, node.children);
    else if (!node.startsWith(old)) current.data = node;
    else if (node !== old) current.appendData(node.slice(old.length));
    current = next;
  });
  while (current) {
    const next = current.nextSibling;
    current.remove();
    current = next;
  }
}

// Leaves equal text alone, because rewriting it would drop the user's selection.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function announce(text) {
  byId("announcer").replaceChildren(make("p", {}, text));
}

// Safari ends an input method's composition before its last keydown, which has key code 229.
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

export const isEscape = (event) => event.key === "Escape" && !isComposing(event);

export const hasTouchOnly = () => matchMedia("(pointer: coarse)").matches;

// Makes `textarea` grow with its text, and submit its form on Enter. A phone's keyboard has no
// Shift+Enter, so there Enter adds a line.
export function makeMessageBox(textarea) {
  fitHeight(textarea);
  textarea.addEventListener("input", () => fitHeight(textarea));
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
    if (hasTouchOnly() && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

// navigator.clipboard is missing where the page is served over plain HTTP to another machine.
function copyByCommand(text) {
  const supply = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", supply);
  return copied;
}

// Calls `show` with a message that says whether `text` was copied, and a little later with null.
export async function copy(text, show) {
  let outcome = "Copied";
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    if (!copyByCommand(text)) outcome = "The browser refused to copy";
  }
  announce(outcome);
  show(outcome);
  setTimeout(() => show(null), CONFIRMATION_MS);
}

export function download(name, text, type) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
