// The two ways in which a user hands over files: a file picker, and dropping them on the page.

import { byId } from "./dom.js";

/** Have a button open a picker, and give what was chosen to `take`. */
export function onPicked(buttonId, inputId, take) {
  const input = byId(inputId);
  byId(buttonId).addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    take([...input.files]);
    input.value = ""; // or the same file could not be chosen again
  });
}

export function onDropped(take) {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  addEventListener("dragover", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    byId("drop-zone").hidden = false;
  });
  addEventListener("dragleave", (event) => event.relatedTarget || (byId("drop-zone").hidden = true));
  addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    byId("drop-zone").hidden = true;
    take([...event.dataTransfer.files]);
  });
}
