// On a narrow screen the list of conversations slides over the page.

import { byId } from "./dom.js";

export class Drawer {
  constructor() {
    byId("open-sidebar").addEventListener("click", () => this.#set(true));
    byId("close-sidebar").addEventListener("click", () => this.close());
    byId("scrim").addEventListener("click", () => this.close());
    matchMedia("(max-width: 48rem)").addEventListener("change", () => this.close()); // as in layout.css
  }

  get isOpen() {
    return document.body.classList.contains("drawer-open");
  }

  close() {
    if (this.isOpen) this.#set(false);
  }

  #set(open) {
    document.body.classList.toggle("drawer-open", open);
    byId("main").inert = byId("skip").inert = open;
    byId("open-sidebar").setAttribute("aria-expanded", open);
    byId(open ? "close-sidebar" : "open-sidebar").focus();
  }
}
