// What the user has chosen, kept in the browser as the fields' own text.

import { ask } from "./dialog.js";
import { byId } from "./dom.js";
import { load, store } from "./storage.js";

export class Settings {
  #values = { ...load("localStorage", "settings"), version: 1 };

  constructor() {
    const effort = byId("effort");
    effort.value = this.#values.effort ?? "";
    effort.addEventListener("change", () => this.#save({ effort: effort.value }));
    byId("open-settings").addEventListener("click", () => this.#edit());
    this.#applyTheme();
  }

  get system() {
    return this.#values.system?.trim() ?? "";
  }

  /** The fields of a chat request. Those left empty are the server's to choose. */
  get fields() {
    const names = [...byId("sampling").elements].map((input) => input.name).filter((name) => this.#values[name]);
    const sampling = Object.fromEntries(names.map((name) => [name, Number(this.#values[name])]));
    return { ...sampling, reasoning_effort: this.#values.effort || undefined };
  }

  async #edit() {
    const form = byId("settings").querySelector("form");
    for (const field of form.querySelectorAll("[name]")) field.value = this.#values[field.name] ?? "";
    if (await ask(byId("settings"))) this.#save(Object.fromEntries(new FormData(form)));
  }

  #save(changes) {
    Object.assign(this.#values, changes);
    store("localStorage", "settings", this.#values);
    this.#applyTheme();
  }

  #applyTheme() {
    document.documentElement.dataset.theme = this.#values.theme ?? "";
  }
}
