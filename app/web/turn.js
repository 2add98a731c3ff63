// One turn of a conversation: a request's messages and its reply.

import { Meter } from "./meter.js";

export class Turn {
  alternative = 0; // its place among the alternatives
  alternatives = 1;
  cutOff = null; // "length" or "interrupted"
  meter = null; // if it was written in this tab
  writing = false;

  /** `messages` are in the API's form. */
  constructor(messages) {
    this.messages = messages;
  }

  /** The turns in the server's description of a session. */
  static allIn({ messages = [], turn_starts: starts, turn_details: details }) {
    return details.map(({ alternative, alternatives, cut_off: cutOff }, index) => {
      const turn = new Turn(messages.slice(starts[index], starts[index + 1]));
      return Object.assign(turn, { alternative, alternatives, cutOff });
    });
  }

  /** A turn whose reply is still to come. A last message from the assistant is continued. */
  static asking(messages) {
    const turn = new Turn(messages.map((message) => ({ ...message })));
    if (!turn.reply) turn.messages.push({ role: "assistant", content: "" });
    return Object.assign(turn, { writing: true, meter: new Meter() });
  }

  get reply() {
    const last = this.messages.at(-1);
    return last?.role === "assistant" ? last : null;
  }

  /** The messages before the reply. */
  get question() {
    return this.reply ? this.messages.slice(0, -1) : this.messages;
  }

  get hasBegun() {
    return Boolean(this.reply?.content || this.reply?.reasoning_content);
  }

  /** Take in a chunk of the streamed reply. */
  add(chunk) {
    this.meter.add(chunk);
    for (const part of ["content", "reasoning_content"]) {
      const text = chunk.choices[0]?.delta[part];
      if (text) this.reply[part] = (this.reply[part] ?? "") + text;
    }
  }

  saysTheSameAs(other) {
    const sameAt = (message, index) => message.content === other.messages[index].content;
    return this.messages.length === other?.messages.length && this.messages.every(sameAt);
  }
}
