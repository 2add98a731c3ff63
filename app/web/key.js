// The API key. It lasts as long as the tab, unless the user asks for more.

import { ask } from "./dialog.js";
import { byId } from "./dom.js";
import { load, store } from "./storage.js";

export class Key {
  value = load("sessionStorage", "key") ?? load("localStorage", "key") ?? "";
  #asking = null;
  #onEntered;

  constructor(onEntered) {
    this.#onEntered = onEntered;
  }

  /** Resolves to whether a key was entered. Requests that are refused together share one question. */
  ask(reason) {
    this.#asking ??= this.#ask(reason).finally(() => (this.#asking = null));
    return this.#asking;
  }

  async #ask(reason) {
    const { key, remember } = byId("key").querySelector("form").elements;
    byId("key-reason").textContent = reason;
    key.value = this.value;
    remember.checked = load("localStorage", "key") !== null;
    const answer = ask(byId("key"));
    key.select();
    if (!(await answer)) return false;
    this.value = key.value.trim();
    store("sessionStorage", "key", (!remember.checked && this.value) || null);
    store("localStorage", "key", (remember.checked && this.value) || null);
    this.#onEntered();
    return true;
  }
}
