// The list of saved conversations, the latest first.

import { isBranch } from "./conversation.js";
import { byId, count, element, iconButton, setChildren } from "./dom.js";

const UNITS = [["year", 31_557_600], ["month", 2_629_800], ["day", 86_400], ["hour", 3600], ["minute", 60]];

export const titleOf = (session) => session?.title?.trim() || (session?.turns ? session.id : "New chat");

export class SessionList {
  #api;
  #erase;
  #sessions = [];
  #rows = new Map();
  #hasMore = false;
  #currentId = null;

  constructor(api, erase) {
    this.#api = api;
    this.#erase = erase;
    setInterval(() => this.#draw(), 60_000); // for "5 minutes ago"
  }

  async load() {
    const page = await this.#api.sessions();
    this.#sessions = [];
    this.#extend(page);
  }

  async loadMore() {
    this.#extend(await this.#api.sessions(this.#sessions.at(-1)?.id));
  }

  /** Take in a session that was written or opened. One from beyond the last page is left for its page. */
  put(session) {
    const known = this.#sessions.find(({ id }) => id === session.id);
    if (known?.updated === session.updated && known.turns === session.turns) return;
    if (this.#hasMore && session.updated <= this.#sessions.at(-1)?.updated) return;
    const others = this.#sessions.filter((each) => each !== known);
    this.#sessions = [session, ...others].sort((a, b) => b.updated - a.updated);
    this.#draw();
  }

  remove(id) {
    this.#sessions = this.#sessions.filter((session) => session.id !== id);
    this.#draw();
  }

  select(id) {
    this.#currentId = id;
    this.#draw();
  }

  #extend(page) {
    const listed = new Set(this.#sessions.map(({ id }) => id));
    this.#sessions.push(...page.data.filter(({ id }) => !listed.has(id)));
    this.#hasMore = page.has_more;
    this.#draw();
  }

  #draw() {
    this.#rows = new Map(this.#sessions.map((session) => [session.id, this.#row(session)]));
    setChildren(byId("sessions"), [...this.#rows.values()]);
    byId("more").hidden = !this.#hasMore;
    byId("no-sessions").hidden = this.#sessions.length > 0;
  }

  /** A row that would look the same is used again, so that it keeps the keyboard's focus. */
  #row(session) {
    const { id, turns, updated } = session;
    const details = [...(isBranch(id) ? ["Branch"] : []), count(turns, "turn"), ago(updated)];
    const row = element("li", {}, [
      element("a", { href: `#${id}`, title: id }, [
        element("span", { class: "name", dir: "auto" }, titleOf(session)),
        element("span", { class: "hint" }, details.join(" · ")),
      ]),
      iconButton("delete", `Delete ${titleOf(session)}`, () => this.#erase(session)),
    ]);
    const old = this.#rows.get(id);
    const kept = old?.textContent === row.textContent ? old : row;
    if (id === this.#currentId) kept.firstChild.setAttribute("aria-current", "page");
    else kept.firstChild.removeAttribute("aria-current");
    return kept;
  }
}

function ago(time) {
  const seconds = Date.now() / 1000 - time;
  const [unit, length] = UNITS.find(([, length]) => seconds >= length) ?? [];
  return unit ? `${count(Math.floor(seconds / length), unit)} ago` : "just now";
}
