// A turn on the page: its messages, and under them its progress, or else its controls and figures.

import { copyButton } from "./clipboard.js";
import { element, iconButton, patchChildren, setChildren } from "./dom.js";
import { viewOf } from "./message.js";

export class TurnView {
  node = element("div", { class: "turn" });
  #turn;
  #drawn = null; // whether it was the last turn when it was drawn, or null if it may have changed since
  #messageActions;
  #views = [];
  #bar = element("progress", { "aria-label": "Reading" });
  #reading = element("span", { class: "hint" });
  #status = element("div", { class: "status" }, [this.#bar, this.#reading]);
  #noticeText = element("span");
  #position = element("span", { class: "hint" });
  #figures = element("span", { class: "figures hint" });
  #buttons;
  #notice;
  #pager;
  #tools;

  /** The view stays at `index` while alternatives come and go, so its buttons keep the keyboard's focus. */
  constructor(index, actions) {
    const step = (by) => () => {
      const alternative = this.#turn.alternative + by;
      if (alternative >= 0 && alternative < this.#turn.alternatives) actions.select(index, alternative);
    };
    const buttons = {
      previous: iconButton("previous", "Previous alternative", step(-1)),
      next: iconButton("next", "Next alternative", step(1)),
      copy: copyButton("Copy", () => this.#turn.reply.content),
      regenerate: iconButton("regenerate", "Regenerate", () => actions.regenerate(index), "changes"),
      branch: iconButton("branch", "Branch into a new chat", () => actions.branch(index), "changes"),
      continue: element("button", { type: "button", class: "button changes", click: actions.continue }, "Continue"),
    };
    this.#buttons = buttons;
    this.#notice = element("div", { class: "notice hint" }, [this.#noticeText, buttons.continue]);
    this.#pager = element("span", { class: "pager changes" }, [buttons.previous, this.#position, buttons.next]);
    const tools = [this.#pager, buttons.copy, buttons.regenerate, buttons.branch, this.#figures];
    this.#tools = element("div", { class: "tools" }, tools);
    this.#messageActions = (position) => ({ ...actions, edit: (text) => actions.edit(index, position, text) });
  }

  show(turn, isLast) {
    if (turn === this.#turn && isLast === this.#drawn) return;
    this.#turn = turn;
    this.#drawn = turn.writing ? null : isLast;
    this.#views = turn.messages.map((message, position) => {
      if (this.#views[position]?.show(message, turn.writing)) return this.#views[position];
      const view = viewOf(message, this.#messageActions(position));
      view.show(message, turn.writing);
      return view;
    });
    const footer = turn.writing ? this.#progress(turn) : this.#controls(turn, isLast);
    setChildren(this.node, [...this.#views.map(({ node }) => node), ...footer]);
  }

  editQuestion() {
    this.#views.findLast((view) => view.edit)?.edit();
  }

  #progress({ meter: { progress } }) {
    this.#bar.hidden = !progress;
    this.#bar.value = progress?.total ? progress.processed / progress.total : 0;
    this.#reading.textContent = progress?.text ?? "";
    return [this.#status];
  }

  #controls(turn, isLast) {
    const { reply, question, alternative, alternatives, cutOff, meter } = turn;
    const buttons = this.#buttons;
    this.#pager.hidden = alternatives === 1;
    this.#position.textContent = `${alternative + 1}/${alternatives}`;
    buttons.previous.ariaDisabled = String(alternative === 0);
    buttons.next.ariaDisabled = String(alternative === alternatives - 1);
    buttons.copy.hidden = !reply?.content;
    buttons.regenerate.hidden = !(reply && question.length);
    buttons.continue.hidden = !(isLast && cutOff && reply?.content.trim() && !reply.tool_calls);
    patchChildren(this.#figures, (meter?.figures ?? []).map((text) => element("span", {}, text)));
    this.#noticeText.textContent = noticeOf(turn);
    return this.#noticeText.textContent ? [this.#notice, this.#tools] : [this.#tools];
  }
}

/** Why a reply is incomplete or blank. */
function noticeOf({ reply, cutOff }) {
  if (!reply) return "";
  const isBlank = !reply.content?.trim() && !reply.tool_calls;
  if (isBlank && reply.reasoning_content) {
    if (cutOff === "interrupted") return "Stopped while thinking, before any answer.";
    if (cutOff !== "length") return "The thoughts ended without an answer.";
    return "The thoughts used up the token limit before any answer. Raise it in Settings, or turn Thinking down.";
  }
  if (cutOff) return cutOff === "length" ? "Cut off at the token limit." : "Stopped.";
  return isBlank ? "The model wrote nothing." : "";
}
