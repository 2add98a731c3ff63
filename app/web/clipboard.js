// The button that copies a message or a block of code.

import { element, icon, iconButton } from "./dom.js";

/** `getText` gives the text as it is at the click. */
export function copyButton(label, getText) {
  const button = iconButton("copy", label, async () => {
    if (!(await copy(getText()))) return;
    button.replaceChildren(icon("check"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1200);
  });
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return copyBySelection(text); // browsers keep their clipboard API from plain HTTP, as on a home network
  }
}

function copyBySelection(text) {
  const focused = document.activeElement;
  const box = element("textarea", { class: "unseen", readonly: "" }, text);
  (document.querySelector("dialog[open]") ?? document.body).append(box); // nothing outside a dialog can be selected
  box.select();
  const copied = document.execCommand("copy");
  box.remove();
  focused?.focus();
  return copied;
}
