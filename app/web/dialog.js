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

/** Show `values` in a dialog's fields. Resolves to those that the user changed, or to null without a confirmation. */
export async function editFields(dialog, values) {
  const fields = [...dialog.querySelectorAll("[name]")];
  for (const field of fields) field.value = values[field.name] ?? "";
  const before = fields.map(({ value }) => value);
  if (!(await ask(dialog))) return null;
  const changed = fields.filter(({ value }, index) => value !== before[index]);
  return Object.fromEntries(changed.map(({ name, value }) => [name, value]));
}
