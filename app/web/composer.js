// The message box, with its documents and its Send and Stop buttons.

import { chip } from "./chip.js";
import { isLong, newDocument } from "./documents.js";
import { byId } from "./dom.js";
import { behaveAsMessageBox, fitHeight, isComposing, onTouchScreen } from "./textbox.js";

export class Composer {
  #box = byId("message");
  #conversation;
  #shownDocuments;
  #actions;

  constructor(actions) {
    this.#actions = actions;
    behaveAsMessageBox(this.#box);
    this.#box.addEventListener("input", () => this.#change({ text: this.#box.value }));
    this.#box.addEventListener("paste", (event) => this.#paste(event));
    this.#box.addEventListener("keydown", (event) => {
      if (event.key !== "ArrowUp" || this.#box.value || isComposing(event)) return;
      event.preventDefault();
      actions.editLast();
    });
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#conversation.busy || !this.#conversation.draft.hasContent) return;
      actions.send();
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
    const { draft, busy, session } = conversation;
    if (this.#box.value !== draft.text) {
      this.#box.value = draft.text;
      fitHeight(this.#box);
    }
    if (this.#shownDocuments !== draft.documents) {
      this.#shownDocuments = draft.documents;
      byId("documents").replaceChildren(...draft.documents.map((each) => chip(each, () => this.#remove(each))));
    }
    this.#box.disabled = byId("attach").disabled = session?.kind === "raw";
    this.#box.placeholder = placeholder(conversation);
    byId("send").disabled = !draft.hasContent || this.#box.disabled;
    byId("send").hidden = busy;
    byId("stop").hidden = !busy;
  }

  /** Not on a phone, where that would cover half the screen with the keyboard. */
  focus() {
    if (!onTouchScreen()) this.#box.focus();
  }

  #change(parts) {
    this.#conversation.draft.set(parts);
    this.#actions.changed(this.#conversation);
  }

  #remove(document) {
    this.#change({ documents: this.#conversation.draft.documents.filter((each) => each !== document) });
    this.focus();
  }

  /** Word processors offer a picture of the text beside it, so files only count where there is no text. */
  #paste(event) {
    const text = event.clipboardData.getData("text/plain");
    const { files } = event.clipboardData;
    if (isLong(text)) {
      event.preventDefault();
      this.#change({ documents: [...this.#conversation.draft.documents, newDocument("Pasted text", text)] });
    } else if (!text && files.length) {
      event.preventDefault();
      this.#actions.attach([...files]);
    }
  }
}

function placeholder({ session, draft }) {
  if (session?.kind === "raw") return "A raw session goes on through /v1/completions";
  return draft.documents.length ? "Ask about it" : "Write a message";
}
