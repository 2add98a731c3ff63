// A reply as it streams in, and the figures measured on it.

import { count } from "./dom.js";

const SHORTEST_SPAN = 250; // milliseconds; a shorter stream may have arrived in one packet

export class Reply {
  role = "assistant";
  content = "";
  thought = "";
  writing = true;
  stopped = false;
  #finishReason = null;
  #usage = null;
  #asked;
  #first;
  #last;

  async read(chunks, onChange) {
    this.#asked = performance.now();
    for await (const chunk of chunks) {
      this.#usage = chunk.usage ?? this.#usage;
      const [choice] = chunk.choices;
      if (!choice) continue;
      this.#finishReason = choice.finish_reason ?? this.#finishReason;
      this.thought += choice.delta.reasoning_content ?? "";
      this.content += choice.delta.content ?? "";
      if (!choice.finish_reason || !this.#last) this.#last = performance.now(); // the last chunk waits for the disk
      this.#first ??= this.#last;
      onChange();
    }
  }

  get figures() {
    if (!this.#usage) return this.stopped ? "Stopped" : "";
    const { completion_tokens: written, prompt_tokens: read, prompt_tokens_details: details } = this.#usage;
    const span = this.#last - this.#first;
    const speed = 1000 * (span < SHORTEST_SPAN ? written / (this.#last - this.#asked) : (written - 1) / span);
    return [
      count(written, "token") + (this.#finishReason === "length" ? " (the limit)" : ""),
      `${speed.toLocaleString("en", { maximumFractionDigits: speed < 10 ? 1 : 0 })} tokens/s`,
      `${(details?.cached_tokens ?? 0).toLocaleString("en")} of ${read.toLocaleString("en")} reused`,
    ].join(" · ");
  }
}
