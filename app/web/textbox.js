// What the message box and the editor of a message share.

export const onTouchScreen = () => matchMedia("(pointer: coarse)").matches;

export function fitHeight(box) {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
}

/** Whether a key belongs to an input method, as when Enter picks a Chinese word. Safari tells only by the code. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

/** Grow with the text, and submit the form on Enter. A phone's keyboard has no Shift+Enter, so there it adds a line. */
export function behaveAsMessageBox(box) {
  box.addEventListener("input", () => fitHeight(box));
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
    if (onTouchScreen() && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    box.form.requestSubmit();
  });
}
