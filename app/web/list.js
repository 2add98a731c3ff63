// The list of conversations: drafts of new chats, and then the latest first. During a search it shows the results.

import { byId, count, element, iconButton, setChildren } from "./dom.js";

const UNITS = [["year", 31_557_600], ["month", 2_629_800], ["day", 86_400], ["hour", 3600], ["minute", 60]];

export class ConversationList {
  #workspace;
  #search;
  #actions;
  #rows = new Map(); // by what they show: a row that stays the same keeps the keyboard's focus

  constructor(workspace, search, actions) {
    this.#workspace = workspace;
    this.#search = search;
    this.#actions = actions;
  }

  show(currentId) {
    const rows = new Map();
    for (const entry of this.#entries()) {
      const key = JSON.stringify(entry);
      const row = this.#rows.get(key) ?? this.#row(entry);
      row.firstChild.ariaCurrent = entry.id === currentId ? "page" : null;
      rows.set(key, row);
    }
    this.#rows = rows;
    setChildren(byId("sessions"), [...rows.values()]);
    byId("more").hidden = !this.#workspace.hasMore || this.#search.results !== null;
    const note = this.#note();
    if (byId("list-note").textContent !== note) byId("list-note").textContent = note;
  }

  #entries() {
    const { opened, sessions } = this.#workspace;
    const { results } = this.#search;
    if (results) return results.map((found) => ({ id: found.id, title: titleOf(found), detail: found.excerpt }));
    const listed = new Set(sessions.map(({ id }) => id));
    const unsaved = [...opened.values()].filter((each) => !each.session && !each.isBlank && !listed.has(each.id));
    return [
      ...unsaved.reverse().map((each) => ({ id: each.id, title: each.title, detail: statusOf(each) })),
      ...sessions.map((session) => {
        const conversation = opened.get(session.id);
        const isCurrent = conversation?.session?.version === session.version;
        const isNamedByDraft = conversation && !session.title && !session.turns;
        const detail = [statusOf(conversation), session.turns && count(session.turns, "turn"), ago(session.updated)];
        const title = isCurrent || isNamedByDraft ? conversation.title : titleOf(session);
        return { id: session.id, title, detail: detail.filter(Boolean).join(" · ") };
      }),
    ];
  }

  #note() {
    if (this.#search.isRunning) return "Searching…";
    if (this.#search.isCutShort) return "There may be more. Add a word to narrow the search.";
    if (this.#rows.size || this.#workspace.owner === null) return "";
    return this.#search.results ? "Nothing was found." : "Your conversations will be listed here.";
  }

  #row({ id, title, detail }) {
    return element("li", {}, [
      element("a", { href: `#${id}`, title }, [
        element("span", { class: "name", dir: "auto" }, title),
        element("span", { class: "hint", dir: "auto" }, detail),
      ]),
      iconButton("edit", `Rename ${title}`, () => this.#actions.rename(id)),
      iconButton("delete", `Delete ${title}`, () => this.#actions.erase(id, title)),
    ]);
  }
}

function titleOf({ id, title, turns, damaged }) {
  return title || (turns || damaged ? id : "New chat");
}

function statusOf(conversation) {
  if (conversation?.busy) return "Answering…";
  return conversation?.draft.hasContent ? "Draft" : "";
}

function ago(time) {
  const seconds = Date.now() / 1000 - time;
  const [unit, length] = UNITS.find(([, length]) => seconds >= length) ?? [];
  return unit ? `${count(Math.floor(seconds / length), unit)} ago` : "just now";
}
