// How fast a turn is read and written, timed in the browser.

import { count, number } from "./dom.js";

const QUIET_START = 500; // milliseconds without a progress bar, which most turns never need
const SHORTEST_SPAN = 20; // milliseconds; the tokens of a shorter reply may have arrived in one packet

export class Meter {
  #asked = performance.now();
  #firstToken = null;
  #lastToken = null;
  #usage = null;
  #readings = []; // each advance of the prompt, with its time
  #total = 0;

  add(chunk) {
    const now = performance.now();
    this.#usage = chunk.usage ?? this.#usage;
    if (chunk.prompt_progress) {
      const { processed, total } = chunk.prompt_progress;
      this.#total = total;
      if (processed > (this.#readings.at(-1)?.processed ?? -1)) this.#readings.push({ processed, time: now });
    }
    const delta = chunk.choices[0]?.delta;
    if (delta?.role) this.#firstToken = now;
    if (delta?.content || delta?.reasoning_content) this.#lastToken = now;
  }

  /** While the prompt is read: its new tokens so far and in all, and a sentence about them. Otherwise null. */
  get progress() {
    const latest = this.#readings.at(-1);
    if (!latest || this.#firstToken !== null || performance.now() - this.#asked < QUIET_START) return null;
    const [history, start] = this.#readings; // the advance to `start` may be a jump to a cached state
    const processed = latest.processed - history.processed;
    const total = this.#total - history.processed;
    const parts = [`Reading ${number(processed)} of ${count(total, "token")}`];
    if (start && start !== latest) {
      const perSecond = (1000 * (latest.processed - start.processed)) / (latest.time - start.time);
      parts.push(speed(perSecond), `about ${duration((total - processed) / perSecond)} left`);
    }
    return { processed, total, text: parts.join(" · ") };
  }

  /** Once the reply has ended: a sentence on reading, and one on writing. */
  get figures() {
    if (!this.#usage) return [];
    const reused = this.#usage.prompt_tokens_details.cached_tokens;
    const read = this.#usage.prompt_tokens - reused;
    const written = this.#usage.completion_tokens;
    const span = this.#lastToken - this.#firstToken;
    const reading = `Read ${count(read, "token")} at ${speed((1000 * read) / (this.#firstToken - this.#asked))}`;
    const writing = `Wrote ${count(written, "token")}`;
    return [
      reused ? `${reading}, reused ${number(reused)}` : reading,
      span < SHORTEST_SPAN ? writing : `${writing} at ${speed((1000 * (written - 1)) / span)}`,
    ];
  }
}

function speed(perSecond) {
  return `${perSecond.toLocaleString("en", { maximumFractionDigits: perSecond < 10 ? 1 : 0 })}/s`;
}

function duration(seconds) {
  return seconds < 100 ? `${Math.ceil(seconds)} s` : `${Math.round(seconds / 60)} min`;
}
