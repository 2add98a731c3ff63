// The dialog of one chat: its title, system message and tuned state, and its export.

import { editFields } from "./dialog.js";
import { documentIn } from "./documents.js";
import { byId, element } from "./dom.js";

const unsaved = new WeakMap(); // the changes to a conversation that the server did not take

/** `settings` have the system message of a chat that has no session yet. */
export async function editDetails(api, conversation, settings) {
  const [models] = await Promise.all([api.models(), conversation.refresh()]);
  const { session } = conversation;
  const state = session?.state ?? "";
  const states = new Set(["", ...models.filter(({ parent }) => parent).map(({ id }) => id), state]);
  byId("state").replaceChildren(...[...states].map((name) => element("option", { value: name }, name || "None")));
  byId("state").closest("label").hidden = states.size === 1;
  byId("system").closest("label").hidden = session?.kind === "raw";
  byId("exports").hidden = byId("reread-note").hidden = !session?.turns;
  byId("export-note").textContent = "";
  byId("export-markdown").onclick = () => download(new Blob([asMarkdown(conversation)]), conversation.title, "md");
  byId("export-session").onclick = () => exportSession(api, conversation);

  const values = { title: session?.title, system: session ? conversation.system : settings.system, state };
  const earlier = unsaved.get(conversation);
  unsaved.delete(conversation);
  const answer = editFields(byId("details"), { ...values, ...earlier });
  byId("chat-title").select();
  const edited = await answer;
  const changes = { ...earlier, ...edited };
  if (!edited || !Object.keys(changes).length) return;
  await conversation.update(changes, settings).catch((error) => {
    unsaved.set(conversation, changes);
    throw error;
  });
}

/** It can take as long as reading the conversation, if the server has to rebuild the state. */
async function exportSession(api, conversation) {
  byId("export-note").textContent = "Exporting…";
  try {
    download(await api.export(conversation.id), conversation.title, "safetensors");
    byId("export-note").textContent = "";
  } catch (error) {
    byId("export-note").textContent = error.message;
  }
}

function asMarkdown({ title, system, session, turns }) {
  if (session.kind === "raw") return session.text;
  const messages = turns.flatMap((turn) => turn.messages);
  if (system) messages.unshift({ role: "system", content: system });
  const sections = messages.map((message) => {
    const heading = documentIn(message) ? "Attachment" : message.role[0].toUpperCase() + message.role.slice(1);
    const thought = message.reasoning_content?.trim().replace(/^/gm, "> ");
    const calls = (message.tool_calls ?? []).map((call) => `    ${call.function.name}(${call.function.arguments})`);
    return [`## ${heading}`, thought, message.content, ...calls].filter(Boolean).join("\n\n");
  });
  return `${[`# ${title}`, ...sections].join("\n\n")}\n`;
}

function download(blob, title, extension) {
  const name = title.replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").slice(0, 60).trim() || "chat";
  const href = URL.createObjectURL(blob);
  element("a", { href, download: `${name}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
