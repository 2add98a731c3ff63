// The browser's storage, which a user may have switched off. `area` is "localStorage" or "sessionStorage".

export function load(area, name) {
  try {
    return JSON.parse(window[area].getItem(`rwkv7.${name}`));
  } catch {
    return null;
  }
}

/** Null removes the entry. */
export function store(area, name, value) {
  try {
    if (value === null) window[area].removeItem(`rwkv7.${name}`);
    else window[area].setItem(`rwkv7.${name}`, JSON.stringify(value));
  } catch {
    // The value then lasts as long as the page.
  }
}

/** Call `listener` whenever another tab has changed an entry of "localStorage". */
export function onStoredElsewhere(name, listener) {
  addEventListener("storage", ({ key }) => (key === null || key === `rwkv7.${name}`) && listener());
}
