// The button that copies a message or a block of code.

import { element, icon, iconButton } from "./dom.js";

export function copyButton(label, text) {
  const button = iconButton("copy", label, async () => {
    if (!(await copy(text))) return;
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
  document.body.append(box);
  box.select();
  const copied = document.execCommand("copy");
  box.remove();
  focused?.focus();
  return copied;
}
