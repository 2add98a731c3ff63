// How each kind of message looks. A view has a `node`, and `show` says whether it can go on showing a message.

import { chip } from "./chip.js";
import { copyButton } from "./clipboard.js";
import { codeBlock } from "./code.js";
import { documentIn, isLong } from "./documents.js";
import { element, iconButton, patchChildren, setChildren } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { behaveAsMessageBox, fitHeight, isComposing } from "./textbox.js";

const EXCERPT = 300; // characters from each end of a long message

/** `actions` has `edit`, which gets the new text, and `leaveEditor`. */
export function viewOf(message, actions) {
  if (message.role === "assistant") return new ReplyView();
  const document = documentIn(message);
  if (document) return fixedView(message, element("div", { class: "message attached" }, chip(document)));
  if (message.role === "user") return new UserView(message, actions);
  const label = message.role === "tool" ? "Tool result" : "System message";
  const children = [element("summary", {}, label), plain(message.content)];
  return fixedView(message, element("details", { class: "message fold" }, children));
}

export function plain(text) {
  return element("div", { class: "plain", dir: "auto" }, text);
}

const isSame = (one, other) => one.role === other.role && one.content === other.content;

function fixedView(message, node) {
  return { node, show: (other) => isSame(message, other) };
}

class UserView {
  node = element("article", { class: "message user", "aria-label": "You" });
  #message;
  #actions;

  constructor(message, actions) {
    this.#message = message;
    this.#actions = actions;
    this.#showText();
  }

  show(message) {
    return isSame(this.#message, message);
  }

  edit() {
    const box = element("textarea", { rows: 1, dir: "auto", "aria-label": "Edited message" });
    const close = () => {
      this.#showText();
      this.#actions.leaveEditor();
    };
    const submit = (event) => {
      event.preventDefault();
      if (box.value.trim() && this.#actions.edit(box.value.trim())) close();
    };
    const keydown = (event) => {
      if (event.key !== "Escape" || isComposing(event)) return;
      event.stopPropagation();
      close();
    };
    const buttons = element("div", { class: "buttons" }, [
      element("span", { class: "hint apart" }, "The original stays, as an alternative."),
      element("button", { type: "button", class: "button", click: close }, "Cancel"),
      element("button", { class: "button primary" }, "Send the edit"),
    ]);
    this.node.replaceChildren(element("form", { class: "editor", submit, keydown }, [box, buttons]));
    behaveAsMessageBox(box);
    box.value = this.#message.content;
    fitHeight(box);
    box.focus();
  }

  #showText() {
    const { content } = this.#message;
    const tools = [copyButton("Copy", () => content), iconButton("edit", "Edit", () => this.edit(), "changes")];
    const text = isLong(content) ? folded(content) : plain(content);
    this.node.replaceChildren(text, element("div", { class: "tools" }, tools));
  }
}

/** A question usually stands at one end of a long text. */
function folded(text) {
  const squeezed = (part) => part.replace(/\s+/g, " ").toWellFormed();
  const length = Math.min(EXCERPT, text.length / 2);
  const ends = [`${squeezed(text.slice(0, length))}…`, `…${squeezed(text.slice(-length))}`];
  return plain([ends[0], chip({ name: "Whole message", text }), ends[1]]);
}

class ReplyView {
  node = element("article", { class: "message assistant", "aria-label": "Assistant" });
  #summary = element("summary");
  #thought = plain("");
  #fold = element("details", { class: "fold" }, [this.#summary, this.#thought]);
  #body = element("div", { class: "markdown" });

  show({ role, content, reasoning_content: thought = "", tool_calls: calls = [] }, isWriting) {
    if (role !== "assistant") return false;
    this.#summary.textContent = isWriting && !content ? "Thinking…" : "Thoughts";
    patchChildren(this.#thought, [new Text(thought.trim())]);
    const blocks = calls.map((call) => codeBlock(call.function.arguments, call.function.name));
    patchChildren(this.#body, [...renderMarkdown(content ?? ""), ...blocks]);
    setChildren(this.node, thought.trim() ? [this.#fold, this.#body] : [this.#body]);
    return true;
  }
}
