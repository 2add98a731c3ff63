// A document folded into a chip, which opens it in a dialog.

import { copyButton } from "./clipboard.js";
import { ask } from "./dialog.js";
import { byId, count, element, icon, iconButton } from "./dom.js";

const SHOWN = 100_000; // characters; laying out megabytes would freeze the page

/** With `remove`, the chip has a button that calls it. */
export function chip(document, remove = null) {
  const label = element("span", { class: "chip-label" }, [
    element("span", { class: "name", dir: "auto" }, document.name),
    element("span", { class: "hint" }, count(document.text.length, "character")),
  ]);
  return element("div", { class: "chip" }, [
    element("button", { type: "button", title: document.name, click: () => view(document) }, [icon("document"), label]),
    remove && iconButton("close", `Remove ${document.name}`, remove),
  ]);
}

function view({ name, text }) {
  byId("viewer-title").textContent = name;
  byId("viewer-text").textContent = text.slice(0, SHOWN);
  const note = text.length > SHOWN ? `The first ${count(SHOWN, "character")} are shown.` : null;
  const copy = copyButton("Copy the document", () => text);
  byId("viewer-tools").replaceChildren(copy, element("span", { class: "hint" }, note));
  ask(byId("viewer"));
  byId("viewer-text").scrollTop = 0;
}
