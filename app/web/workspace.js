// One owner's conversations: those that the server lists, and those that are open in this tab or have drafts.

import { Conversation, newId } from "./conversation.js";
import { Draft, DraftStore } from "./drafts.js";

export class Workspace {
  owner = null; // until the server has said
  drafts = new DraftStore();
  opened = new Map(); // a conversation keeps its draft, and goes on streaming, while another is shown
  sessions = []; // the latest first
  hasMore = false;
  #api;
  #listener;
  #changes = 0; // to the list from this tab, which outdate a list that is on its way

  /** `listener` hears of every change, with the conversation if it is to one. */
  constructor(api, listener) {
    this.#api = api;
    this.#listener = listener;
  }

  conversation(id = newId()) {
    if (!this.opened.has(id)) {
      const draft = new Draft(this.drafts, id);
      this.opened.set(id, new Conversation(this.#api, id, draft, (changed) => this.#changed(changed)));
    }
    return this.opened.get(id);
  }

  /** Fetch the list, and what has changed elsewhere in `current` and in the conversations that have work under way. */
  async sync(current, { inBackground }) {
    const changes = this.#changes;
    const page = await this.#api.latestSessions({ inBackground });
    const isFirst = this.owner === null;
    if (isFirst) await this.#restoreDrafts(page.owner);
    if (isFirst || changes === this.#changes) this.#takeFirstPage(page);
    const watched = [...this.opened.values()].filter((each) => each === current || each.busy || each.draft.sent);
    await Promise.all(watched.filter((each) => this.#mayHaveChanged(each)).map((each) => each.refresh()));
  }

  async loadMore() {
    const page = await this.#api.sessions({ after: this.sessions.at(-1).id });
    const listed = new Set(this.sessions.map(({ id }) => id));
    this.sessions = [...this.sessions, ...page.data.filter(({ id }) => !listed.has(id))];
    this.hasMore = page.has_more;
    this.#listener();
  }

  forget(id) {
    this.opened.delete(id);
    this.sessions = this.sessions.filter((session) => session.id !== id);
    this.#changes++;
    this.#listener();
  }

  /** What was typed before the owner was known is stored too. */
  async #restoreDrafts(owner) {
    this.owner = owner;
    const stored = await this.drafts.load(owner);
    for (const id of new Set([...this.opened.keys(), ...stored.keys()])) {
      const conversation = this.conversation(id);
      const parts = stored.get(id) ?? {};
      conversation.draft.prepend(parts, { sent: conversation.draft.sent ?? parts.sent ?? null });
      this.#listener(conversation);
    }
  }

  #takeFirstPage({ data, has_more: hasMore }) {
    const listed = new Set(data.map(({ id }) => id));
    const isOlder = ({ id, updated }) => hasMore && !listed.has(id) && updated <= data.at(-1).updated;
    const older = this.sessions.filter(isOlder);
    this.sessions = [...data, ...older];
    if (!older.length) this.hasMore = hasMore;
    this.#listener();
  }

  #mayHaveChanged({ id, session, draft, busy, loading }) {
    const listed = this.sessions.find((each) => each.id === id);
    return listed?.version !== session?.version || Boolean(!busy && (loading || draft.sent || session?.busy));
  }

  #changed(conversation) {
    if (this.opened.get(conversation.id) !== conversation) return; // it has been forgotten
    if (conversation.session && !conversation.deleted) this.#put(conversation.session);
    this.#listener(conversation);
  }

  /** A session from beyond the last page is left for its page. */
  #put(session) {
    const known = this.sessions.find(({ id }) => id === session.id);
    if (known?.version >= session.version) return;
    if (!known && this.hasMore && session.updated <= this.sessions.at(-1)?.updated) return;
    this.sessions = [session, ...this.sessions.filter((each) => each !== known)].sort((a, b) => b.updated - a.updated);
    this.#changes++;
  }
}
