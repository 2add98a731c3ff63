// The line above the message box that says what went wrong.

import { ApiError } from "./api.js";
import { byId } from "./dom.js";

/** An empty text hides the line. */
export function report(problem) {
  byId("problem").hidden = !problem;
  byId("problem-text").textContent = problem;
}

/** Resolves to the action's result, or to null after showing why it failed. */
export async function attempt(action) {
  try {
    return await action();
  } catch (error) {
    if (!(error instanceof ApiError)) reportError(error);
    report(error.message);
    return null;
  }
}

/** Try an action on each item in turn, and show every failure. */
export async function attemptEach(items, action) {
  const failures = [];
  for (const item of items) await action(item).catch((error) => failures.push(error.message));
  report(failures.join("\n"));
}
