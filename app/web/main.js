// What the user's actions do. The address after # names the open conversation.

import { Api, ApiError } from "./api.js";
import { Composer } from "./composer.js";
import { newId } from "./conversation.js";
import { editDetails } from "./details.js";
import { ask } from "./dialog.js";
import { readDocument } from "./documents.js";
import { byId } from "./dom.js";
import { Drawer } from "./drawer.js";
import { onDropped, onPicked } from "./files.js";
import { Key } from "./key.js";
import { ConversationList } from "./list.js";
import { attempt, attemptEach, report } from "./problem.js";
import { Search } from "./search.js";
import { Settings } from "./settings.js";
import { isComposing } from "./textbox.js";
import { Transcript } from "./transcript.js";
import { Workspace } from "./workspace.js";

const POLL = 5000; // milliseconds between looks for what other tabs and devices have done

class Page {
  #key = new Key({ entered: (owner) => this.#keyEntered(owner), changedElsewhere: () => this.#restart() });
  #api = new Api(this.#key);
  #settings = new Settings();
  #drawer = new Drawer();
  #workspace = new Workspace(this.#api, (conversation) => this.#changed(conversation));
  #search = new Search(this.#api, () => this.#changed());
  #list = new ConversationList(this.#workspace, this.#search, {
    rename: (id) => this.#editDetails(this.#workspace.conversation(id)),
    erase: (id, title) => attempt(() => this.#erase(id, title)),
  });
  #composer = new Composer({
    send: () => this.#answer((chat, fields) => chat.send(fields, this.#settings)),
    attach: (files) => this.#attach(files),
    changed: (conversation) => this.#changed(conversation),
    editLast: () => this.#current.busy || this.#transcript.editLast(this.#current),
  });
  #transcript = new Transcript({
    edit: (index, position, text) => this.#answer((chat, fields) => chat.edit(index, position, text, fields)),
    // With the same seed the reply would be the same.
    regenerate: (index) => this.#answer((chat, fields) => chat.regenerate(index, { ...fields, seed: undefined })),
    continue: () => this.#answer((chat, fields) => chat.continue(fields)),
    select: (index, alternative) => this.#select(index, alternative),
    branch: (index) => attempt(() => this.#branch(index)),
    leaveEditor: () => this.#composer.focus(),
  });
  #current;
  #frame = null;
  #branching = false;
  #restarting = false;

  start() {
    addEventListener("hashchange", () => this.#openAddress());
    addEventListener("keydown", (event) => this.#escape(event));
    addEventListener("beforeunload", (event) => this.#hasWorkUnderWay() && event.preventDefault());
    addEventListener("focus", () => this.#poll());
    document.addEventListener("visibilitychange", () => this.#poll());
    this.#workspace.drafts.onChangedElsewhere((change) => this.#draftChangedElsewhere(change));
    setInterval(() => this.#poll(), POLL);
    byId("new-chat").addEventListener("click", () => this.#go(this.#workspace.conversation()));
    byId("sessions").addEventListener("click", (event) => event.target.closest("a") && this.#drawer.close());
    byId("more").addEventListener("click", () => attempt(() => this.#workspace.loadMore()));
    byId("dismiss").addEventListener("click", () => report(""));
    byId("open-details").addEventListener("click", () => this.#editDetails(this.#current));
    byId("open-key").addEventListener("click", () => this.#changeKey());
    onPicked("attach", "attach-files", (files) => this.#attach(files));
    onPicked("import", "import-files", (files) => attemptEach(files, (file) => this.#import(file)));
    onDropped((files) => this.#attach(files));
    this.#openAddress(this.#connect());
  }

  async #sync({ inBackground }) {
    await this.#workspace.sync(this.#current, { inBackground });
    this.#settings.setOwner(this.#workspace.owner);
  }

  #connect() {
    return attempt(async () => {
      await this.#sync({ inBackground: false });
      byId("model").textContent = (await this.#api.models())[0].id;
      return true;
    });
  }

  #poll() {
    if (document.hidden || this.#restarting || this.#api.isLockedOut) return;
    this.#sync({ inBackground: true }).catch(() => {}); // the user's next action reports it
  }

  /** A delete in another tab does not take away the text that the user is looking at. */
  #draftChangedElsewhere({ id, parts, isErasure }) {
    const conversation = this.#workspace.conversation(id);
    if (isErasure && conversation === this.#current) return;
    const { sent, ...written } = parts;
    Object.assign(conversation.draft, written);
    if (sent === null && !conversation.busy) conversation.draft.sent = null; // the tab that sent it has settled it
    this.#changed(conversation);
  }

  #changeKey() {
    const warning = "Another owner's key, or none, erases your drafts from this browser.";
    this.#key.ask(`Needed if the server was started with keys. ${warning}`);
  }

  async #keyEntered(owner) {
    const { drafts, owner: before } = this.#workspace;
    const isOtherOwner = before !== null && before !== owner;
    if (isOtherOwner) drafts.stopWriting();
    this.#settings.setOwner(owner);
    await drafts.keepOnly(owner);
    if (isOtherOwner) await this.#restart();
    report("");
    setTimeout(() => this.#connect()); // once the key is in use
  }

  /** Load the page afresh, which leaves nothing of the old owner's. It never resolves. */
  #restart() {
    this.#restarting = true;
    this.#workspace.drafts.stopWriting();
    document.body.hidden = true;
    history.replaceState(null, "", location.pathname);
    location.reload();
    return new Promise(() => {});
  }

  #hasWorkUnderWay() {
    if (this.#restarting) return false;
    return document.querySelector(".editor") !== null || [...this.#workspace.opened.values()].some(({ busy }) => busy);
  }

  /** `connected` resolves to true once the drafts have been loaded. */
  #openAddress(connected = true) {
    const id = location.hash.slice(1);
    const conversation = this.#workspace.conversation(id || undefined);
    conversation.loading = Boolean(id) && !conversation.session;
    this.#open(conversation);
    if (!id) return;
    attempt(async () => {
      if (!(await connected)) return;
      await conversation.refresh();
      if (conversation.isBlank) throw new ApiError(`There is no conversation “${id}”. A message will start it.`);
    });
  }

  #go(conversation) {
    history.pushState(null, "", conversation.isBlank ? location.pathname : `#${conversation.id}`);
    this.#open(conversation);
  }

  #open(conversation) {
    this.#current = conversation;
    report("");
    this.#drawer.close();
    this.#transcript.follow();
    this.#changed(conversation);
    this.#draw();
    this.#composer.focus();
  }

  /** Tokens can come much faster than frames. */
  #changed(conversation) {
    if (this.#restarting) return;
    if (conversation?.deleted && !conversation.busy) return this.#replaceDeleted(conversation);
    if (conversation === this.#current) {
      this.#composer.show(conversation);
      if (!conversation.isBlank && !location.hash) history.replaceState(null, "", `#${conversation.id}`);
    }
    this.#frame ??= requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    this.#transcript.show(this.#current);
    this.#list.show(this.#current.id);
    byId("title").textContent = this.#current.session || this.#current.busy ? this.#current.title : "New chat";
  }

  /** What the user has written and not sent moves to a new chat. */
  #replaceDeleted(conversation) {
    const successor = this.#workspace.conversation();
    successor.draft.prepend(conversation.draft);
    conversation.draft.clear();
    this.#workspace.forget(conversation.id);
    if (conversation !== this.#current) return;
    this.#go(successor);
    report("This conversation has been deleted.");
  }

  /** Begin a turn in the open conversation, and return whether that was possible. */
  #answer(begin) {
    if (this.#current.busy) return false;
    report("");
    this.#transcript.follow();
    this.#composer.focus();
    attempt(async () => {
      const turn = await begin(this.#current, this.#settings.fields);
      byId("announcer").textContent = turn.reply.content; // a screen reader gets the reply once, whole
    });
    return true;
  }

  #select(index, alternative) {
    if (this.#current.busy) return;
    report("");
    this.#transcript.follow(index === this.#current.turns.length - 1);
    attempt(() => this.#current.select(index, alternative));
  }

  /** A double click makes one branch. */
  async #branch(index) {
    if (this.#branching) return;
    this.#branching = true;
    const { id, title } = this.#current;
    const branch = this.#workspace.conversation();
    try {
      await this.#api.fork(id, branch.id, index + 1);
      await branch.refresh();
      this.#go(branch);
      await branch.update({ title: `${[...title].slice(0, 150).join("")} (branch)` });
    } finally {
      this.#branching = false;
    }
  }

  #attach(files) {
    const conversation = this.#current;
    attemptEach(files, async (file) => {
      if (file.name.endsWith(".safetensors")) return this.#import(file);
      const document = await readDocument(file);
      conversation.draft.set({ documents: [...conversation.draft.documents, document] });
      this.#changed(conversation);
      this.#composer.focus();
    });
  }

  async #import(file) {
    const id = newId();
    this.#drawer.close();
    await this.#api.import(id, file).catch((error) => {
      throw new ApiError(`“${file.name}” was not imported. ${error.message}`);
    });
    const conversation = this.#workspace.conversation(id);
    await conversation.refresh();
    this.#go(conversation);
  }

  async #editDetails(conversation) {
    await attempt(async () => {
      await editDetails(this.#api, conversation, this.#settings);
      await this.#search.run();
    });
  }

  async #erase(id, title) {
    byId("confirm-text").textContent = `“${title}” will be erased, with its alternatives and its draft.`;
    if (!(await ask(byId("confirm")))) return;
    await this.#workspace.conversation(id).erase();
    this.#workspace.forget(id);
    if (id === this.#current.id) this.#go(this.#workspace.conversation());
    else byId("new-chat").focus();
    await this.#search.run();
  }

  #escape(event) {
    if (event.key !== "Escape" || isComposing(event) || document.querySelector("dialog[open]")) return;
    if (this.#drawer.isOpen) this.#drawer.close();
    else this.#current.stop();
  }
}

new Page().start();
