// What the user's actions do. The address after # names the open session.

import { Api, ApiError } from "./api.js";
import { Composer } from "./composer.js";
import { Conversation, newId } from "./conversation.js";
import { ask } from "./dialog.js";
import { byId } from "./dom.js";
import { Drawer } from "./drawer.js";
import { Key } from "./key.js";
import { SessionList, titleOf } from "./sessions.js";
import { Settings } from "./settings.js";
import { isComposing } from "./textbox.js";
import { Transcript } from "./transcript.js";

class Page {
  #key = new Key(() => this.#connect());
  #api = new Api(this.#key);
  #settings = new Settings();
  #drawer = new Drawer();
  #list = new SessionList(this.#api, (session) => this.#try(() => this.#erase(session)));
  #composer = new Composer({
    send: (text) => this.#send(this.#current, text),
    editLast: () => this.#editLast(),
  });
  #transcript = new Transcript({
    edit: (message, text) => this.#edit(message, text),
    leaveEditor: () => this.#composer.focus(),
    branch: (message) => this.#branch(message.turn),
    regenerate: () => this.#regenerate(this.#current),
  });
  #opened = new Map(); // a conversation keeps its draft, and goes on streaming, while another is shown
  #current;
  #lastBlank;
  #frame = null;
  #forking = false;

  start() {
    addEventListener("hashchange", () => this.#openAddress());
    addEventListener("keydown", (event) => this.#escape(event));
    addEventListener("beforeunload", (event) => {
      if ([...this.#opened.values()].some(({ busy }) => busy)) event.preventDefault();
    });
    byId("new-chat").addEventListener("click", () => this.#go(this.#blank()));
    byId("sessions").addEventListener("click", (event) => event.target.closest("a") && this.#drawer.close());
    byId("more").addEventListener("click", () => this.#try(() => this.#list.loadMore()));
    byId("dismiss").addEventListener("click", () => this.#report(""));
    byId("open-key").addEventListener("click", () => this.#changeKey());
    this.#openAddress();
    this.#connect();
  }

  #connect() {
    this.#try(async () => {
      await this.#list.load();
      this.#changed(this.#current); // it may have had a turn since the list was sent
      byId("model").textContent = await this.#api.modelName();
      byId("model").hidden = false;
    });
  }

  async #changeKey() {
    const reason = "Needed if the server was started with keys. Each key has its own conversations.";
    if (!(await this.#key.ask(reason))) return;
    for (const [id, { busy }] of this.#opened) {
      if (!busy) this.#opened.delete(id); // they were read with the old key
    }
    this.#openAddress();
  }

  #conversation(id) {
    return this.#opened.get(id) ?? new Conversation(this.#api, id, (changed) => this.#changed(changed));
  }

  /** One that was never saved is used again, so that its draft is not lost. */
  #blank() {
    if (!this.#lastBlank || this.#lastBlank.session || this.#lastBlank.busy) this.#lastBlank = this.#conversation(newId());
    return this.#lastBlank;
  }

  #openAddress() {
    const id = location.hash.slice(1);
    const conversation = id ? this.#conversation(id) : this.#blank();
    if (id && !conversation.busy) this.#try(() => this.#load(conversation));
    this.#open(conversation);
  }

  async #load(conversation) {
    await conversation.refresh();
    if (conversation.session || conversation.busy) return;
    this.#list.remove(conversation.id);
    throw new ApiError(`There is no conversation “${conversation.id}”. A message will start it.`);
  }

  #go(conversation) {
    history.pushState(null, "", conversation.session ? `#${conversation.id}` : location.pathname);
    this.#open(conversation);
  }

  #open(conversation) {
    this.#opened.set(conversation.id, conversation);
    this.#current = conversation;
    this.#list.select(conversation.id);
    this.#report("");
    this.#drawer.close();
    this.#transcript.follow();
    this.#changed(conversation);
    this.#draw();
    this.#composer.focus();
  }

  /** Tokens can come much faster than frames. */
  #changed(conversation) {
    if (conversation.session) this.#list.put(conversation.session);
    if (conversation !== this.#current) return;
    this.#composer.show(conversation);
    if (conversation.session && !location.hash) history.replaceState(null, "", `#${conversation.id}`);
    this.#frame ??= requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    this.#transcript.show(this.#current);
    byId("title").textContent = titleOf(this.#current.session);
  }

  /** `earlier` are messages of the same turn. If no turn is saved, the text goes back into the message box. */
  async #send(conversation, text, earlier = []) {
    const messages = [...earlier, { role: "user", content: text }];
    if (await this.#answer(() => conversation.send(messages, this.#settings.fields, this.#settings.system))) return;
    conversation.draft = [text, conversation.draft].filter(Boolean).join("\n");
    this.#changed(conversation);
  }

  #regenerate(conversation) {
    if (conversation.busy) return;
    this.#composer.focus();
    // With the same seed the reply would be the same.
    this.#answer(() => conversation.regenerate({ ...this.#settings.fields, seed: undefined }));
  }

  async #answer(turn) {
    this.#report("");
    this.#transcript.follow();
    const reply = await this.#try(turn);
    byId("announcer").textContent = reply?.content ?? ""; // a screen reader gets the reply once, whole
    return reply;
  }

  #editLast() {
    if (!this.#current.busy) this.#transcript.edit(this.#current.messages.findLast(({ role }) => role === "user"));
  }

  async #edit(message, text) {
    const earlier = this.#current.before(message);
    const branch = await this.#branch(message.turn - 1);
    if (branch) this.#send(branch, text, earlier);
    return branch;
  }

  /** A double click makes one branch. */
  async #branch(turn) {
    if (this.#forking) return null;
    this.#forking = true;
    const branch = await this.#try(() => this.#current.fork(turn));
    this.#forking = false;
    if (branch) this.#go(branch);
    return branch;
  }

  async #erase(session) {
    byId("confirm-text").textContent = `“${titleOf(session)}” will be erased from the server. Its branches stay.`;
    if (!(await ask(byId("confirm")))) return;
    await this.#opened.get(session.id)?.finish(); // or its turn would bring the session back
    await this.#api.erase(session.id);
    this.#opened.delete(session.id);
    this.#list.remove(session.id);
    if (session.id === this.#current.id) this.#go(this.#blank());
    else byId("new-chat").focus();
  }

  #escape(event) {
    if (event.key !== "Escape" || isComposing(event) || document.querySelector("dialog[open]")) return;
    if (this.#drawer.isOpen) this.#drawer.close();
    else this.#current.stop();
  }

  /** Resolves to the action's result, or to null after showing why it failed. */
  async #try(action) {
    try {
      return await action();
    } catch (error) {
      if (!(error instanceof ApiError)) reportError(error);
      this.#report(error.message);
      return null;
    }
  }

  #report(problem) {
    byId("problem").hidden = !problem;
    byId("problem-text").textContent = problem;
  }
}

new Page().start();
