// The search field. The server looks through every conversation, a page at a time.

import { byId } from "./dom.js";
import { attempt } from "./problem.js";

const PAUSE = 200; // milliseconds after a keystroke
const ENOUGH = 100; // results

export class Search {
  results = null; // sessions with an `excerpt`, or null while the field is empty
  isRunning = false;
  #field = byId("search");
  #api;
  #listener;

  constructor(api, listener) {
    this.#api = api;
    this.#listener = listener;
    let timer;
    this.#field.addEventListener("input", () => {
      clearTimeout(timer);
      timer = setTimeout(() => attempt(() => this.run()), PAUSE);
    });
    this.#field.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && this.#field.value) event.stopPropagation(); // it only empties the field
    });
  }

  get isCutShort() {
    return this.results?.length >= ENOUGH;
  }

  async run() {
    const q = this.#field.value.trim();
    const results = q ? [] : null;
    this.results = results;
    this.isRunning = Boolean(q);
    try {
      for (let after = ""; this.isRunning; ) {
        this.#listener();
        const page = await this.#api.sessions({ q, after });
        if (this.results !== results) return; // a later search has taken over
        results.push(...page.data);
        after = page.last_id;
        this.isRunning = page.has_more && !this.isCutShort;
      }
    } finally {
      if (this.results === results) this.isRunning = false;
      this.#listener();
    }
  }
}
