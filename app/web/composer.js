// The message box, with its Send and Stop buttons.

import { byId } from "./dom.js";
import { behaveAsMessageBox, fitHeight, isComposing, onTouchScreen } from "./textbox.js";

export class Composer {
  #box = byId("message");
  #conversation;

  constructor({ send, editLast }) {
    behaveAsMessageBox(this.#box);
    this.#box.addEventListener("input", () => {
      this.#conversation.draft = this.#box.value;
      this.show(this.#conversation);
    });
    this.#box.addEventListener("keydown", (event) => {
      if (event.key !== "ArrowUp" || this.#box.value || isComposing(event)) return;
      event.preventDefault();
      editLast();
    });
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      const { draft, busy } = this.#conversation;
      if (busy || !draft.trim()) return;
      this.#conversation.draft = "";
      send(draft.trim());
      this.focus();
    });
    byId("stop").addEventListener("click", () => {
      this.#conversation.stop();
      this.focus();
    });
    byId("skip").addEventListener("click", () => this.#box.focus());
  }

  show(conversation) {
    this.#conversation = conversation;
    if (this.#box.value !== conversation.draft) {
      this.#box.value = conversation.draft;
      fitHeight(this.#box);
    }
    this.#box.disabled = conversation.session?.kind === "raw";
    this.#box.placeholder = this.#box.disabled ? "A raw session goes on through /v1/completions" : "Write a message";
    byId("send").disabled = !conversation.draft.trim();
    byId("send").hidden = conversation.busy;
    byId("stop").hidden = !conversation.busy;
  }

  /** Not on a phone, where that would cover half the screen with the keyboard. */
  focus() {
    if (!onTouchScreen()) this.#box.focus();
  }
}
