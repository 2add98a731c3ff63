// The server's HTTP API.

/** A failure whose message is for the user. `status` is 0 when there was no HTTP status to tell of it. */
export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

const sessionPath = (id) => `v1/sessions/${encodeURIComponent(id)}`;
const listPath = (query) => `v1/sessions?${new URLSearchParams({ order: "recent", ...query })}`;

export async function ownerOf(key) {
  return (await (await request(key, "GET", listPath({ limit: 1 }))).json()).owner;
}

export class Api {
  isLockedOut = false; // the last request was refused for its key
  #key;
  #listed = {}; // the first page of the list, with its ETag

  constructor(key) {
    this.#key = key;
  }

  async models() {
    return (await this.#json("GET", "v1/models")).data;
  }

  sessions(query) {
    return this.#json("GET", listPath(query));
  }

  /** The first page of the list, which the server sends only if it has changed. */
  async latestSessions({ inBackground }) {
    const { etag, page } = this.#listed;
    const response = await this.#send("GET", listPath({}), undefined, { etag, inBackground });
    if (response.status === 304) return page;
    this.#listed = { etag: response.headers.get("ETag"), page: await response.json() };
    return this.#listed.page;
  }

  /** A session with its turns from `fromTurn` on, or null if there is none. */
  session(id, fromTurn = 0) {
    return this.#json("GET", `${sessionPath(id)}?from_turn=${fromTurn}`).catch(nullIfMissing);
  }

  create(id, fields) {
    return this.#json("POST", "v1/sessions", { id, ...fields });
  }

  update(id, fields) {
    return this.#json("PATCH", sessionPath(id), fields);
  }

  erase(id) {
    return this.#json("DELETE", sessionPath(id)).catch(nullIfMissing);
  }

  fork(id, newId, turn) {
    return this.#json("POST", `${sessionPath(id)}/fork`, { id: newId, turn });
  }

  select(id, turn, alternative) {
    return this.#json("POST", `${sessionPath(id)}/select`, { turn, alternative });
  }

  async export(id) {
    return (await this.#send("GET", `${sessionPath(id)}/export`)).blob();
  }

  import(id, file) {
    return this.#json("PUT", sessionPath(id), file);
  }

  /** The chunks of a streamed reply. It ends without an error only if the server sent all of it. */
  async *chat(body, signal) {
    const streamed = { ...body, stream: true, stream_options: { include_usage: true }, return_progress: true };
    const response = await this.#send("POST", "v1/chat/completions", streamed, { signal });
    for await (const line of lines(response.body)) {
      if (!line.startsWith("data:")) continue;
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
    throw new ApiError("The connection was lost before the reply ended.");
  }

  async #json(method, path, body) {
    return (await this.#send(method, path, body)).json();
  }

  /** Asks for a key for as long as the server wants one, unless it is `inBackground`. */
  async #send(method, path, body, options = {}) {
    for (;;) {
      const key = this.#key.value;
      try {
        const response = await request(key, method, path, body, options);
        this.isLockedOut = false;
        return response;
      } catch (error) {
        this.isLockedOut = error.status === 401;
        if (!this.isLockedOut || options.inBackground) throw error;
        if (key === this.#key.value && !(await this.#key.ask(error.message))) throw error;
      }
    }
  }
}

/** `body` is a file, or a value to send as JSON. */
async function request(key, method, path, body, { signal, etag } = {}) {
  const isFile = body instanceof Blob;
  const headers = {
    ...(key && { Authorization: `Bearer ${key}` }),
    ...(etag && { "If-None-Match": etag }),
    ...(body && { "Content-Type": isFile ? "application/octet-stream" : "application/json" }),
  };
  const options = { method, headers, body: isFile ? body : JSON.stringify(body), signal, cache: "no-store" };
  const response = await fetch(path, options).catch(() => {
    throw new ApiError("The server cannot be reached.");
  });
  if (response.ok || response.status === 304) return response;
  if (response.status === 401) {
    throw new ApiError(key ? "The server did not accept this key." : "This server needs a key.", 401);
  }
  const answer = await response.json().catch(() => null); // a proxy's error is not JSON
  throw new ApiError(answer?.error?.message ?? `The server answered with status ${response.status}.`, response.status);
}

function nullIfMissing(error) {
  if (error.status === 404) return null;
  throw error;
}

/** The whole lines of a stream, until it ends or breaks. */
async function* lines(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const whole = (rest + value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}
