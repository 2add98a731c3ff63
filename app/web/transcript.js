// The open conversation's messages. The view follows new text until the user scrolls away from it.

import { byId, setChildren } from "./dom.js";
import { plain, viewOf } from "./message.js";

const NEAR_THE_END = 24; // pixels

export class Transcript {
  #actions;
  #views = new WeakMap();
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

  follow() {
    this.#following = true;
  }

  show(conversation) {
    const { messages, regenerable, session, busy } = conversation;
    const nodes = messages.map((message) => {
      if (!this.#views.has(message)) this.#views.set(message, viewOf(message, this.#actions));
      const view = this.#views.get(message);
      view.update({ regenerable: message === regenerable });
      return view.node;
    });
    setChildren(byId("transcript"), session?.kind === "raw" ? [plain(session.text)] : nodes);
    byId("transcript").classList.toggle("busy", busy);
    byId("welcome").hidden = conversation.loading || byId("transcript").hasChildNodes();
    this.#keepUp();
  }

  edit(message) {
    this.#views.get(message)?.edit();
  }

  #keepUp() {
    if (this.#following) this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }
}
