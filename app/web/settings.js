// What the user has chosen for all chats, kept in the browser as the fields' own text.

import { editFields } from "./dialog.js";
import { byId } from "./dom.js";
import { load, onStoredElsewhere, store } from "./storage.js";

export class Settings {
  #values = {};
  #owner; // of this tab's key. Another tab may have stored the system message of another.

  constructor() {
    byId("effort").addEventListener("change", ({ target }) => this.#save({ effort: target.value }));
    byId("open-settings").addEventListener("click", async () => {
      const changes = await editFields(byId("settings"), { ...this.#values, system: this.system });
      if (changes) this.#save("system" in changes ? { ...changes, owner: this.#owner } : changes);
    });
    onStoredElsewhere("settings", () => this.#show(load("localStorage", "settings")));
    this.#show(load("localStorage", "settings"));
  }

  /** The system message that a new chat starts with. */
  get system() {
    const { system = "", owner } = this.#values;
    return !owner || owner === this.#owner ? system.trim() : "";
  }

  /** The fields of a chat request. Those left empty are the server's to choose. */
  get fields() {
    const names = [...byId("sampling").elements].map((input) => input.name).filter((name) => this.#values[name]);
    const sampling = Object.fromEntries(names.map((name) => [name, Number(this.#values[name])]));
    return { ...sampling, reasoning_effort: this.#values.effort || undefined };
  }

  /** The system message is an owner's own text, so it does not pass to the next one. */
  setOwner(owner) {
    if (owner === this.#owner) return;
    this.#owner = owner;
    const before = this.#values.owner;
    if (owner !== before) this.#save(before ? { owner, system: "" } : { owner });
  }

  /** What is stored is read first, since another tab may have changed other values. */
  #save(changes) {
    this.#show({ ...this.#values, ...load("localStorage", "settings"), ...changes, version: 1 });
    store("localStorage", "settings", this.#values);
  }

  #show(values) {
    this.#values = values ?? {};
    byId("effort").value = this.#values.effort ?? "";
    document.documentElement.dataset.theme = this.#values.theme ?? "";
  }
}
