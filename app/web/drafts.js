// What the user has written and the server does not have yet. It is kept in IndexedDB, which has room for documents.

const STORE = "drafts"; // its keys are [owner, conversation, part], so a keystroke does not write the documents again

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const isEmpty = (value) => !value || value.length === 0;

/** The drafts of one owner. Where the browser refuses to store them, they last as long as the page. */
export class DraftStore {
  #database = null;
  #owner = null; // nothing is written without one
  #tabs = new BroadcastChannel("rwkv7.drafts"); // they share a draft, or each would overwrite the other's
  #opened = this.#open().catch(() => {});

  /** Start writing for `owner`, and resolve to a map of the parts that are stored for each conversation. */
  async load(owner) {
    await this.#opened;
    this.#owner = owner;
    const drafts = new Map();
    for (const { key, value } of await this.#records()) {
      const [whose, id, part] = key;
      if (whose === owner) drafts.set(id, { ...drafts.get(id), [part]: value });
    }
    return drafts;
  }

  /** `listener` gets the `id`, `parts` and `isErasure` of what another tab of the same owner puts. */
  onChangedElsewhere(listener) {
    this.#tabs.onmessage = ({ data }) => data.owner === this.#owner && listener(data);
  }

  put(id, parts, isErasure) {
    if (!this.#database || this.#owner === null) return;
    this.#tabs.postMessage({ owner: this.#owner, id, parts, isErasure });
    const transaction = this.#database.transaction(STORE, "readwrite");
    for (const [part, value] of Object.entries(parts)) {
      const key = [this.#owner, id, part];
      if (isEmpty(value)) transaction.objectStore(STORE).delete(key);
      else transaction.objectStore(STORE).put({ key, value });
    }
    transaction.commit(); // at once, in case the page is about to close
  }

  stopWriting() {
    this.#owner = null;
  }

  /** Erase the drafts of everyone but `owner`. */
  async keepOnly(owner) {
    await this.#opened;
    const others = (await this.#records()).filter(({ key }) => key[0] !== owner);
    if (!others.length) return;
    const transaction = this.#database.transaction(STORE, "readwrite");
    for (const { key } of others) transaction.objectStore(STORE).delete(key);
    await new Promise((resolve) => (transaction.oncomplete = transaction.onabort = resolve));
  }

  async #open() {
    const request = indexedDB.open("rwkv7");
    request.onupgradeneeded = () => request.result.createObjectStore(STORE, { keyPath: "key" });
    this.#database = await result(request);
    this.#database.onclose = () => (this.#database = null); // as when the user clears the site's data
  }

  async #records() {
    return this.#database ? result(this.#database.transaction(STORE).objectStore(STORE).getAll()) : [];
  }
}

/** The draft of one conversation. */
export class Draft {
  text = "";
  documents = []; // each has a name and a text
  sent = null; // the text and documents of a turn that the server may not have saved yet
  #store;
  #id;

  constructor(store, id) {
    this.#store = store;
    this.#id = id;
  }

  get hasContent() {
    return this.text.trim() !== "" || this.documents.length > 0;
  }

  set(parts, { isErasure = false } = {}) {
    Object.assign(this, parts);
    this.#store.put(this.#id, parts, isErasure);
  }

  /** Put text and documents before what is in the message box. */
  prepend({ text = "", documents = [] }, otherParts = {}) {
    const joined = [text, this.text].filter(Boolean).join("\n");
    this.set({ text: joined, documents: [...documents, ...this.documents], ...otherParts });
  }

  clear() {
    this.set({ text: "", documents: [], sent: null }, { isErasure: true });
  }
}
