// The API key. It lasts as long as the tab, unless the user asks for more.

import { ownerOf } from "./api.js";
import { ask } from "./dialog.js";
import { byId } from "./dom.js";
import { load, onStoredElsewhere, store } from "./storage.js";

const storedKey = () => load("sessionStorage", "key") ?? load("localStorage", "key") ?? "";

export class Key {
  value = storedKey();
  #asking = null;
  #entered;

  /**
   * `entered` gets the owner of a new key, or null if the key was cleared. No request uses the key until it resolves.
   * `changedElsewhere` is called when another tab has changed the remembered key that this one uses.
   */
  constructor({ entered, changedElsewhere }) {
    this.#entered = entered;
    onStoredElsewhere("key", () => storedKey() === this.value || changedElsewhere());
  }

  /** Resolves to whether a key was entered. Requests that are refused together share one question. */
  ask(reason) {
    this.#asking ??= this.#ask(reason).finally(() => (this.#asking = null));
    return this.#asking;
  }

  /** A key is tried before it replaces the old one, so a typing error costs nothing. */
  async #ask(reason) {
    const { key, remember } = byId("key").querySelector("form").elements;
    key.value = this.value;
    remember.checked = load("localStorage", "key") !== null;
    for (;;) {
      byId("key-reason").textContent = reason;
      const answer = ask(byId("key"));
      key.select();
      if (!(await answer)) return false;
      const value = key.value.trim();
      if (!value && !this.value) return false;
      let owner = null;
      try {
        owner = await ownerOf(value);
      } catch (error) {
        reason = error.message;
        if (value) continue;
      }
      store("sessionStorage", "key", (!remember.checked && value) || null);
      store("localStorage", "key", (remember.checked && value) || null);
      await this.#entered(owner);
      this.value = value;
      return true;
    }
  }
}
