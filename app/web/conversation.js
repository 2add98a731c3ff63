// One session as the page knows it. The server's log is the truth, and is read again around every turn.

import { ApiError } from "./api.js";
import { Reply } from "./reply.js";

const BRANCH = "branch-";
const SAVE_ATTEMPTS = 20;

export const isBranch = (id) => id.startsWith(BRANCH);

/** Not `crypto.randomUUID`, which browsers keep from plain HTTP. */
export function newId(prefix = "chat-") {
  const bytes = crypto.getRandomValues(new Uint8Array(8));
  return prefix + Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export class Conversation {
  session = null; // as the server last described it; null until the first turn is saved
  draft = "";
  loading = false;
  #api;
  #listener;
  #saved = []; // each has role, content, turn, and `sent`: the message in the API's form
  #pending = null; // the turn under way
  #latest = null; // the promise of the last turn begun

  constructor(api, id, listener) {
    this.id = id;
    this.#api = api;
    this.#listener = listener;
  }

  get busy() {
    return this.#pending !== null;
  }

  get messages() {
    if (!this.#pending) return this.#saved;
    const { replaces, shown } = this.#pending;
    return [...this.#saved.filter((message) => message.turn !== replaces), ...shown];
  }

  /** The last reply, if its turn holds a question that can be asked again. */
  get regenerable() {
    const last = this.#saved.at(-1);
    return last?.role === "assistant" && this.before(last).length ? last : null;
  }

  /** What came before a message in its own turn, in the API's form. */
  before(message) {
    const earlier = this.#saved.slice(0, this.#saved.indexOf(message));
    return earlier.filter(({ turn }) => turn === message.turn).map(({ sent }) => sent);
  }

  async refresh() {
    this.loading = true;
    try {
      this.#adopt(await this.#api.session(this.id), this.#saved);
    } finally {
      this.loading = false;
      this.#listener(this);
    }
  }

  /** Copy the first `turn` turns to a new session. */
  async fork(turn) {
    const branch = new Conversation(this.#api, newId(BRANCH), this.#listener);
    await this.#api.fork(this.id, branch.id, turn);
    branch.#adopt(await this.#api.session(branch.id), this.#saved);
    return branch;
  }

  /** Resolves to the reply, or to null if it was stopped before it began. `system` is for a new session only. */
  send(messages, fields, system) {
    return this.#turn(messages, fields, { system });
  }

  /** The old reply stays in the log until a whole new one takes its place. Resolves to null if it was stopped. */
  regenerate(fields) {
    return this.#turn(this.before(this.regenerable), fields, { replaces: this.regenerable.turn });
  }

  stop() {
    this.#pending?.abort.abort();
  }

  /** Stop, and wait until what was written has been saved. */
  async finish() {
    this.stop();
    await this.#latest?.catch(() => {}); // whoever began the turn hears of its failure
  }

  #turn(messages, fields, options) {
    this.#latest = this.#run(messages, fields, options);
    return this.#latest;
  }

  async #run(messages, fields, { replaces = null, system = "" }) {
    const reply = new Reply();
    const abort = new AbortController();
    this.#pending = { replaces, abort, shown: [...messages.map(shown), reply] };
    this.#listener(this);
    try {
      const kept = await this.#turnsToKeep(replaces);
      if (system && !this.session) messages = [{ role: "system", content: system }, ...messages];
      const body = { ...fields, messages, session_id: this.id, session_turn: replaces ? kept : undefined };
      try {
        await reply.read(this.#api.chat(body, abort.signal), () => this.#listener(this));
      } catch (error) {
        reply.stopped = abort.signal.aborted;
        if (replaces && reply.stopped) return null;
        if (replaces || error.status) throw error;
        if (reply.stopped && !(await this.#saveStopped(messages, reply, kept))) return null;
        if (!reply.stopped && !holdsTurn(await this.#api.session(this.id).catch(() => null), messages, kept)) throw error;
      }
      await this.#settle(reply, kept + 1);
      return reply;
    } finally {
      reply.writing = false;
      this.#pending = null;
      this.#listener(this);
    }
  }

  /** Another tab or program may have written to the session since it was shown. */
  async #turnsToKeep(replaces) {
    const known = this.session;
    const session = await this.#api.session(this.id);
    if (known && !session) throw new ApiError("This conversation has been deleted from the server. Start a new chat.");
    this.#adopt(session, this.#saved);
    if (replaces && (session.turns !== known.turns || session.tokens !== known.tokens)) {
      throw new ApiError("This conversation has gone on elsewhere, so nothing was replaced.");
    }
    return replaces ? replaces - 1 : (session?.turns ?? 0);
  }

  /** The server drops a turn whose reader leaves, unless it had just finished it. Resolves to whether one is saved. */
  async #saveStopped(asked, reply, kept) {
    const messages = [...asked, { role: "assistant", content: reply.content }];
    for (let attempt = 1; ; attempt++) {
      const session = await this.#api.session(this.id);
      if (holdsTurn(session, asked, kept)) return true;
      if (!reply.content) return false;
      try {
        // Should the turn commit at this very moment, `session_turn` puts ours in its place rather than after it.
        await this.#api.append(this.id, { messages, session_turn: session?.turns ?? 0 });
        return true;
      } catch (error) {
        // The session is busy until the server has seen the connection close.
        if (error.status !== 409 || attempt === SAVE_ATTEMPTS) throw error;
        await new Promise((resolve) => setTimeout(resolve, 25 * attempt));
      }
    }
  }

  /** The turn is saved, so failing to read it back must not pass for a failed turn, which the user would send again. */
  async #settle(reply, turn) {
    const session = await this.#api.session(this.id).catch(() => null);
    if (session) return this.#adopt(session, this.messages);
    reply.sent = { role: reply.role, content: reply.content };
    for (const message of this.#pending.shown) message.turn = turn;
    this.#saved = this.messages;
    this.session = { id: this.id, kind: "chat", ...this.session, turns: turn, updated: Date.now() / 1000 };
  }

  /** A message that is `known` already keeps its figures, which the log does not hold. */
  #adopt(session, known) {
    this.session = session;
    let turn = 0;
    // A system message has no place in `known` until the server has listed it.
    if (session?.messages?.[0]?.role === "system" && known[0]?.role !== "system") known = [null, ...known];
    this.#saved = (session?.messages ?? []).map((sent, index) => {
      while (session.turn_starts[turn] <= index) turn++;
      const message = { ...shown(sent), turn };
      const same = known[index]?.role === message.role && known[index].content.trim() === message.content.trim();
      return same ? Object.assign(known[index], message) : message;
    });
  }
}

function shown(sent) {
  const thought = sent.reasoning_content && { thought: sent.reasoning_content };
  return { role: sent.role, content: sent.content ?? "", sent, ...thought };
}

/** Whether a turn whose end never arrived was saved all the same. */
function holdsTurn(session, asked, kept) {
  return session?.turns === kept + 1 && session.messages?.at(-2)?.content === asked.at(-1).content;
}
