// Building elements. Strings only ever become text nodes or attribute values, so no text can turn into markup.

const SVG = "http://www.w3.org/2000/svg";

export const byId = (id) => document.getElementById(id);

/** An element. Attributes that are functions are event listeners; null attributes and children are left out. */
export function element(tag, attributes = {}, children = []) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value != null) node.setAttribute(name, value);
  }
  for (const child of [children].flat()) {
    if (child != null) node.append(child);
  }
  return node;
}

export function icon(name) {
  const use = document.createElementNS(SVG, "use");
  use.setAttribute("href", `#icon-${name}`);
  const svg = document.createElementNS(SVG, "svg");
  svg.append(use);
  return svg;
}

export function iconButton(name, label, click, kind = "") {
  const attributes = { type: "button", class: `icon-button ${kind}`, "aria-label": label, title: label, click };
  return element("button", attributes, icon(name));
}

/** Make `nodes` the children of `parent`. Those that stay keep their focus, selection and scroll position. */
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) {
    if (!wanted.has(child)) child.remove();
  }
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** Like `setChildren` for new nodes: a child that looks the same as its replacement stays. */
export function patchChildren(parent, nodes) {
  const old = [...parent.childNodes];
  setChildren(parent, nodes.map((node, index) => (node.isEqualNode(old[index] ?? null) ? old[index] : node)));
}

export const number = (value) => value.toLocaleString("en");

export function count(value, noun) {
  return `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
}
