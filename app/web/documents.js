// Documents: text files and long pastes. Each is a user message of its own, so the server can resume after it.

import { ApiError } from "./api.js";

const MAX_MEBIBYTES = 16; // about the four million tokens that a server takes in one request by default
const LONG = { characters: 4000, lines: 60 };
const OPENING = /^Document: (.*)\n(`{3,})\n/;

export const isLong = (text) => text.length > LONG.characters || text.split("\n").length > LONG.lines;

export function newDocument(name, text) {
  return { name: name.replace(/\s+/g, " "), text: text.replace(/\r\n?/g, "\n") };
}

/** Read a file in UTF-8, or in UTF-16 with a byte order mark. The error for any other names the cause. */
export async function readDocument(file) {
  const refusal = (cause) => new ApiError(`“${file.name}” ${cause}`);
  if (file.size > MAX_MEBIBYTES * 2 ** 20) throw refusal(`is larger than the limit of ${MAX_MEBIBYTES} MiB.`);
  const text = await readAsText(file).catch(() => {
    throw refusal("cannot be read. If it is a folder, attach the files in it.");
  });
  if (text.startsWith("%PDF-")) throw refusal("is a PDF. Attach its text, or paste it.");
  if (text.includes("\0")) throw refusal("is binary, or UTF-16 without a byte order mark. Save it as UTF-8 text.");
  if (text.includes("\ufffd") && !(await isUtf8(file))) throw refusal("is not UTF-8 text. Save it as UTF-8.");
  if (!text.trim()) throw refusal("is empty.");
  return newDocument(file.name, text);
}

/** The message that holds a document. A fence keeps its blank lines, which the chat template drops from prose. */
export function documentMessage({ name, text }) {
  const longest = (text.match(/`{3,}/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return { role: "user", content: `Document: ${name}\n${fence}\n${text.replace(/\n$/, "")}\n${fence}` };
}

/** The document in a message, or null. */
export function documentIn({ role, content }) {
  const [opening, name, fence] = (role === "user" && OPENING.exec(content)) || [];
  if (!opening || !content.endsWith(`\n${fence}`)) return null;
  return { name, text: content.slice(opening.length, -fence.length - 1) };
}

/** Unlike `file.text()`, this follows a byte order mark. */
function readAsText(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsText(file, "utf-8");
  });
}

async function isUtf8(file) {
  try {
    new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());
    return true;
  } catch {
    return false;
  }
}
