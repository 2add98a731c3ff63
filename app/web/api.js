// The server's HTTP API.

/** A failure whose message is for the user. `status` is 0 when there was no HTTP status to tell of it. */
export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

const sessionPath = (id) => `v1/sessions/${encodeURIComponent(id)}`;

export class Api {
  #key;

  constructor(key) {
    this.#key = key;
  }

  async modelName() {
    return (await this.#json("GET", "v1/models")).data[0].id;
  }

  sessions(after) {
    return this.#json("GET", `v1/sessions?${new URLSearchParams({ order: "recent", ...(after && { after }) })}`);
  }

  /** Null if there is none. */
  session(id) {
    return this.#json("GET", sessionPath(id)).catch(nullIfMissing);
  }

  erase(id) {
    return this.#json("DELETE", sessionPath(id)).catch(nullIfMissing);
  }

  fork(id, newId, turn) {
    return this.#json("POST", `${sessionPath(id)}/fork`, { id: newId, turn });
  }

  append(id, body) {
    return this.#json("POST", `${sessionPath(id)}/append`, body);
  }

  /** The chunks of a streamed reply. It ends without an error only if the server sent all of it. */
  async *chat(body, signal) {
    const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
    const response = await this.#send("POST", "v1/chat/completions", streamed, signal);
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

  async #send(method, path, body, signal) {
    for (;;) {
      const key = this.#key.value;
      const headers = {
        ...(key && { Authorization: `Bearer ${key}` }),
        ...(body && { "Content-Type": "application/json" }),
      };
      const request = { method, headers, body: JSON.stringify(body), signal, cache: "no-store" };
      const response = await fetch(path, request).catch(() => {
        throw new ApiError("The server cannot be reached.");
      });
      if (response.ok) return response;
      if (response.status !== 401) throw await failure(response);
      const reason = key ? "The server did not accept this key." : "This server needs a key.";
      if (key === this.#key.value && !(await this.#key.ask(reason))) throw new ApiError(reason, 401);
    }
  }
}

function nullIfMissing(error) {
  if (error.status === 404) return null;
  throw error;
}

async function failure(response) {
  const body = await response.json().catch(() => null); // a proxy's error is not JSON
  return new ApiError(body?.error?.message ?? `The server answered with status ${response.status}.`, response.status);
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
