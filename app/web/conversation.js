// One session as the page knows it. The server's log is the truth, and is checked around every turn.

import { ApiError } from "./api.js";
import { documentMessage } from "./documents.js";
import { Turn } from "./turn.js";

const NO_TURNS = 2 ** 31 - 1; // as `from_turn`
const TITLE_LENGTH = 80;
// How often to look for an interrupted turn: while the server says that it is busy, and where another replica answers.
const LOOKS = { busy: 20, idle: 5 };

/** Not `crypto.randomUUID`, which browsers keep from plain HTTP. */
export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(8));
  return `chat-${Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}

export class Conversation {
  session = null; // as the server last described it; null until it is created
  loading = false;
  deleted = false; // it had a session, which is gone
  #api;
  #listener;
  #saved = [];
  #pending = null; // the turn under way, the number of turns that it keeps if it replaces one, and its abort
  #newTitle = null; // while it waits to be saved
  #queue = Promise.resolve();

  constructor(api, id, draft, listener) {
    this.id = id;
    this.draft = draft;
    this.#api = api;
    this.#listener = listener;
  }

  get busy() {
    return this.#pending !== null;
  }

  /** Whether it has nothing that an address or a row in the list could lead to. */
  get isBlank() {
    return !(this.session || this.busy || this.draft.hasContent || this.draft.sent);
  }

  get turns() {
    return this.#pending ? [...this.#saved.slice(0, this.#pending.replaces), this.#pending.turn] : this.#saved;
  }

  get system() {
    return this.session?.messages?.slice(0, this.session.turn_starts[0])[0]?.content ?? "";
  }

  get title() {
    const untitled = this.session?.turns ? this.id : summary(this.draft.sent ?? this.draft);
    return this.#newTitle || this.session?.title || untitled || "New chat";
  }

  /** Take in what other tabs and devices have done to the session. */
  async refresh() {
    if (this.busy) {
      if (this.session && !(await this.#api.session(this.id, NO_TURNS))) this.#markDeleted();
      return;
    }
    this.loading = !this.session;
    await this.#inOrder(async () => {
      await this.#catchUp().finally(() => (this.loading = false));
      if (!this.busy && !this.session?.busy) this.#settleSent();
    });
  }

  /** Change the `title`, `system` or `state`, once the reply under way has ended. `settings` are for a new session. */
  update(changes, settings) {
    this.#newTitle = changes.title;
    this.#listener(this);
    return this.#inOrder(async () => {
      try {
        if (this.session) await this.#api.update(this.id, changes);
        else await this.#api.create(this.id, { system: settings.system, ...changes });
        await this.#catchUp();
      } finally {
        this.#newTitle = null;
      }
    });
  }

  select(index, alternative) {
    return this.#inOrder(async () => {
      await this.#catchUpUnchanged();
      await this.#api.select(this.id, index, alternative);
      await this.#catchUp();
    });
  }

  /** Send the draft. This and the next three resolve to the turn. `settings` are for a new session. */
  send(fields, settings) {
    const { text, documents } = this.draft;
    const messages = documents.map(documentMessage);
    if (text.trim()) messages.push({ role: "user", content: text.trim() });
    const title = documents.length ? summary(this.draft) : undefined; // the server's own would be the document's start
    this.draft.set({ text: "", documents: [], sent: this.#sent({ text, documents }, messages, this.#saved.length) });
    return this.#ask(messages, fields, { settings, title });
  }

  /** Answer `text` in place of the message at `position` in a turn. */
  edit(index, position, text, fields) {
    const messages = [...this.#saved[index].messages.slice(0, position), { role: "user", content: text }];
    this.draft.set({ sent: this.#sent({ text, documents: [] }, messages, index) });
    return this.#ask(messages, fields, { replaces: index });
  }

  regenerate(index, fields) {
    return this.#ask(this.#saved[index].question, fields, { replaces: index });
  }

  continue(fields) {
    return this.#ask(this.#saved.at(-1).messages, fields, { replaces: this.#saved.length - 1 });
  }

  stop() {
    this.#pending?.abort.abort();
  }

  async erase() {
    this.stop();
    await this.#inOrder(() => this.#api.erase(this.id));
    this.draft.clear();
  }

  /** Run an action once the earlier ones have ended, so that the page does not compete with itself for the session. */
  #inOrder(action) {
    const result = this.#queue.then(action).finally(() => this.#listener(this));
    this.#queue = result.catch(() => {}); // whoever began it hears of its failure
    return result;
  }

  #ask(messages, fields, { replaces, settings, title }) {
    const turn = Turn.asking(messages);
    const abort = new AbortController();
    this.#pending = { turn, replaces, abort };
    this.#listener(this);
    return this.#inOrder(async () => {
      try {
        await (replaces === undefined ? this.#catchUpOrCreate(settings, title) : this.#catchUpUnchanged());
        const kept = replaces ?? this.#saved.length;
        const where = { session_id: this.id, session_turn: kept, keep_alternatives: true, keep_partial: true };
        await this.#stream(turn, kept, { ...fields, messages, ...where }, abort.signal);
        return turn;
      } finally {
        turn.writing = false;
        this.#pending = null;
        this.#settleSent();
      }
    });
  }

  async #stream(turn, kept, body, signal) {
    let failure = null;
    try {
      for await (const chunk of this.#api.chat(body, signal)) {
        turn.add(chunk);
        this.#listener(this);
      }
    } catch (error) {
      failure = error;
    }
    if (failure?.status) throw failure; // it was refused, and nothing has changed
    try {
      const saved = await this.#readBack(turn, kept);
      const isOurs = saved && saved.question.at(-1)?.content === turn.question.at(-1)?.content;
      if (isOurs && saved.cutOff !== "interrupted") return; // at most its end was lost on the way
    } catch {
      if (failure) throw signal.aborted ? new ApiError("The server cannot be reached.") : failure;
      // The turn is saved. To report a failure would make the user send it again.
      this.#saved = [...this.#saved.slice(0, kept), turn];
      this.draft.set({ sent: null });
    }
    if (failure && !signal.aborted) throw failure;
  }

  /** Resolves to the turn as the server has saved it, or to null. It saves an interrupted one once it sees us leave. */
  async #readBack(turn, kept) {
    const before = this.session.version;
    for (let look = 1; ; look++) {
      const session = await this.#api.session(this.id, kept);
      if (!session) return this.#markDeleted();
      if (session.version !== before) {
        if (session.version === before + 1) this.#adopt(session, kept);
        else await this.#catchUp();
        return this.#saved[kept] && Object.assign(this.#saved[kept], { meter: turn.meter });
      }
      const isExpected = session.busy ? look < LOOKS.busy : turn.hasBegun && look < LOOKS.idle;
      if (!isExpected) return null;
      await new Promise((resolve) => setTimeout(resolve, 25 * look));
    }
  }

  /** The turns are only fetched if the session has changed. */
  async #catchUp() {
    const known = this.session;
    const latest = known && (await this.#api.session(this.id, NO_TURNS));
    if (latest && latest.version === known.version && latest.created === known.created) {
      known.busy = latest.busy;
      return;
    }
    const session = await this.#api.session(this.id);
    if (session) this.#adopt(session, 0);
    else if (known) this.deleted = true;
  }

  /** Before a change to turns that the user is looking at. */
  async #catchUpUnchanged() {
    const shown = this.#saved;
    await this.#catchUp();
    if (this.deleted) throw new ApiError("This conversation has been deleted.");
    if (shown.length !== this.#saved.length || shown.some((turn, index) => !turn.saysTheSameAs(this.#saved[index]))) {
      throw new ApiError("This conversation has gone on elsewhere, so nothing was changed.");
    }
  }

  async #catchUpOrCreate(settings, title) {
    await this.#catchUp();
    if (this.deleted) throw new ApiError("This conversation has been deleted.");
    if (!this.session) await this.#api.create(this.id, { system: settings.system, title });
    else if (title && !this.session.title) await this.#api.update(this.id, { title });
    else return;
    await this.#catchUp();
  }

  /** `session` has its turns from `fromTurn` on. One that is known already keeps its figures, which the log lacks. */
  #adopt(session, fromTurn) {
    const fresh = Turn.allIn(session);
    for (const [index, turn] of fresh.entries()) {
      const known = this.#saved[fromTurn + index];
      if (turn.saysTheSameAs(known)) turn.meter = known.meter;
    }
    this.#saved = [...this.#saved.slice(0, fromTurn), ...fresh];
    this.session = session;
  }

  /** The turn under way was part of what has been deleted, so its message does not return to the box. */
  #markDeleted() {
    this.deleted = true;
    this.draft.set({ sent: null });
    this.stop();
    return null;
  }

  /** What it takes to tell later, after a reload if need be, whether the server saved a turn. */
  #sent(written, messages, index) {
    return { ...written, index, lastMessage: messages.at(-1).content, version: this.session?.version ?? 0 };
  }

  /** Forget what was sent if the server has it, and otherwise return it to the message box. */
  #settleSent() {
    const { sent } = this.draft;
    if (!sent) return;
    const holdsIt = ({ question }) => question.at(-1)?.content === sent.lastMessage;
    const isSaved = this.session?.version > sent.version && this.#saved.slice(sent.index).some(holdsIt);
    if (isSaved) this.draft.set({ sent: null });
    else this.draft.prepend(sent, { sent: null });
  }
}

function summary({ text, documents }) {
  const parts = [documents[0]?.name, text.slice(0, 4 * TITLE_LENGTH).trim()].filter(Boolean);
  return [...parts.join(": ").replace(/\s+/g, " ")].slice(0, TITLE_LENGTH).join("");
}
