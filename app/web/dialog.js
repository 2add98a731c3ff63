// Asking a question in one of the page's dialogs.

/** Resolves to whether the user confirmed it, as against Cancel or Escape. */
export function ask(dialog) {
  dialog.querySelector("[data-cancel]").onclick = () => dialog.close();
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}
