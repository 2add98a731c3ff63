// How each kind of message looks. A view has a `node`, and `update` brings it up to date.

import { copyButton } from "./clipboard.js";
import { codeBlock } from "./code.js";
import { element, iconButton, patchChildren, setChildren } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { behaveAsMessageBox, fitHeight, isComposing } from "./textbox.js";

const FIGURES = "Tokens written, their speed, and how many of the prompt's tokens were not read again";

export function viewOf(message, actions) {
  if (message.role === "user") return new UserView(message, actions);
  if (message.role === "assistant") return new ReplyView(message, actions);
  const label = message.role === "tool" ? "Tool result" : "System message";
  const node = element("details", { class: "message fold" }, [element("summary", {}, label), plain(message.content)]);
  return { node, update() {} };
}

export function plain(text) {
  return element("div", { class: "plain", dir: "auto" }, text);
}

class UserView {
  node = element("article", { class: "message user", "aria-label": "You" });
  #message;
  #actions;

  constructor(message, actions) {
    this.#message = message;
    this.#actions = actions;
    this.#show();
  }

  update() {}

  edit() {
    const box = element("textarea", { rows: 1, dir: "auto", "aria-label": "Edited message" });
    const cancel = () => {
      this.#show();
      this.#actions.leaveEditor();
    };
    const submit = async (event) => {
      event.preventDefault();
      if (box.value.trim() && (await this.#actions.edit(this.#message, box.value.trim()))) this.#show();
    };
    const keydown = (event) => {
      if (event.key !== "Escape" || isComposing(event)) return;
      event.stopPropagation();
      cancel();
    };
    const buttons = element("div", { class: "buttons" }, [
      element("span", { class: "hint apart" }, "This starts a branch. The original stays in the list."),
      element("button", { type: "button", class: "button", click: cancel }, "Cancel"),
      element("button", { class: "button primary" }, "Send the edit"),
    ]);
    this.node.replaceChildren(element("form", { class: "editor", submit, keydown }, [box, buttons]));
    behaveAsMessageBox(box);
    box.value = this.#message.content;
    fitHeight(box);
    box.focus();
  }

  #show() {
    const { content } = this.#message;
    const tools = [copyButton("Copy", content), iconButton("edit", "Edit", () => this.edit(), "changes")];
    this.node.replaceChildren(plain(content), element("div", { class: "tools" }, tools));
  }
}

class ReplyView {
  node = element("article", { class: "message assistant", "aria-label": "Assistant" });
  #summary = element("summary");
  #thought = plain("");
  #fold = element("details", { class: "fold" }, [this.#summary, this.#thought]);
  #body = element("div", { class: "markdown" });
  #tools = element("div", { class: "tools" });
  #message;
  #actions;
  #drawn;

  constructor(message, actions) {
    this.#message = message;
    this.#actions = actions;
  }

  update({ regenerable }) {
    const { content, thought = "", writing = false, sent } = this.#message;
    const state = [content.length, thought.length, writing, regenerable].join();
    if (state === this.#drawn) return;
    this.#drawn = state;

    this.#summary.textContent = writing && !content ? "Thinking…" : "Thoughts";
    patchChildren(this.#thought, [new Text(thought.trim())]);
    const calls = (sent?.tool_calls ?? []).map((call) => codeBlock(call.function.arguments, call.function.name));
    patchChildren(this.#body, [...renderMarkdown(content), ...calls]);
    this.#tools.replaceChildren(...(writing ? [] : this.#toolsFor(regenerable)));
    this.node.classList.toggle("writing", writing);
    setChildren(this.node, [...(thought.trim() ? [this.#fold] : []), this.#body, this.#tools]);
  }

  #toolsFor(regenerable) {
    return [
      copyButton("Copy", this.#message.content),
      iconButton("branch", "Branch from here", () => this.#actions.branch(this.#message), "changes"),
      ...(regenerable ? [iconButton("regenerate", "Regenerate", this.#actions.regenerate, "changes")] : []),
      element("span", { class: "figures hint", title: FIGURES }, this.#message.figures),
    ];
  }
}
