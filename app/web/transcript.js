// The open conversation's turns. The view follows new text until the user scrolls away from it.

import { byId, setChildren } from "./dom.js";
import { plain, viewOf } from "./message.js";
import { TurnView } from "./turn-view.js";

const NEAR_THE_END = 24; // pixels

export class Transcript {
  #actions;
  #views = new WeakMap(); // of each conversation's turns, so that an edit under way outlasts a look at another
  #systemView = null;
  #scroller = byId("scroller");
  #following = true;

  constructor(actions) {
    this.#actions = actions;
    let lastTop = 0;
    this.#scroller.addEventListener("scroll", () => {
      const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
      const gap = scrollHeight - scrollTop - clientHeight;
      if (scrollTop < lastTop && gap > 1) this.#following = false;
      else if (gap < NEAR_THE_END) this.#following = true;
      lastTop = scrollTop;
    });
    new ResizeObserver(() => this.#keepUp()).observe(this.#scroller); // as when a phone's keyboard opens
  }

  follow(following = true) {
    this.#following = following;
  }

  show(conversation) {
    const { turns, system, session, busy, loading } = conversation;
    const nodes = session?.kind === "raw" ? [plain(session.text)] : this.#turnNodes(conversation);
    setChildren(byId("transcript"), system ? [this.#systemNode(system), ...nodes] : nodes);
    byId("transcript").classList.toggle("busy", busy);
    byId("welcome").hidden = loading || turns.length > 0 || system !== "";
    this.#keepUp();
  }

  editLast(conversation) {
    this.#views.get(conversation).at(-1)?.editQuestion();
  }

  #turnNodes(conversation) {
    const known = this.#views.get(conversation) ?? [];
    const views = conversation.turns.map((turn, index, turns) => {
      const view = known[index] ?? new TurnView(index, this.#actions);
      view.show(turn, index === turns.length - 1);
      return view;
    });
    this.#views.set(conversation, views);
    return views.map(({ node }) => node);
  }

  #systemNode(content) {
    const message = { role: "system", content };
    if (!this.#systemView?.show(message)) this.#systemView = viewOf(message);
    return this.#systemView.node;
  }

  #keepUp() {
    if (this.#following) this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }
}
