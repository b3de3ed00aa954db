// The frame around the conversation: the notices above it and the two side panels.

import { button, byId, iconButton, isEscape, make } from "./dom.js";

// Holds the notices by name. A dismissed warning stays in the map, so that it does not return.
const notices = new Map();

export function withdraw(name) {
  notices.get(name)?.element.remove();
  notices.delete(name);
}

// Shows a notice until it is withdrawn or dismissed. `actions` maps button labels to handlers.
export function notify(name, text, actions = {}, { warning = false } = {}) {
  if (warning && notices.get(name)?.text === text) return;
  withdraw(name);
  const buttons = Object.entries(actions).map(([label, act]) => button(label, act, "link"));
  const element = make(
    "div",
    { className: warning ? "notice warning" : "notice", id: `notice-${name}` },
    make("p", {}, text),
    ...buttons,
    iconButton("close", "Dismiss", () => element.remove()),
  );
  notices.set(name, { element, text });
  byId("notices").append(element);
}

// Reports a lasting state. Repeating a warning with the same text has no effect.
export const warn = (name, text, actions) => notify(name, text, actions, { warning: true });

// A side panel is a column in a window at least `minWidth` wide, and otherwise a modal drawer.
export class Panel {
  constructor(id, minWidth) {
    this.element = byId(id);
    this.toggle = byId(`${id}-toggle`);
    this.wide = matchMedia(`(min-width: ${minWidth})`);
    this.wide.addEventListener("change", () => this.#show(this.wide.matches));
    this.toggle.onclick = () => (this.element.hidden ? this.open() : this.close());
    this.element.querySelector(".close").onclick = () => this.close();
    byId("scrim").addEventListener("click", () => this.closeDrawer());
    this.element.addEventListener("keydown", (event) => {
      if (!isEscape(event) || this.wide.matches) return;
      event.stopPropagation();
      this.close();
    });
    this.#show(this.wide.matches);
  }

  open() {
    this.#show(true);
    this.element.focus();
  }

  close() {
    this.#show(false);
    this.toggle.focus();
  }

  closeDrawer() {
    if (!this.element.hidden && !this.wide.matches) this.close();
  }

  #show(visible) {
    this.element.hidden = !visible;
    this.element.classList.toggle("drawer", !this.wide.matches);
    this.toggle.setAttribute("aria-expanded", visible);
    const drawer = document.querySelector(".drawer:not([hidden])");
    byId("scrim").hidden = !drawer;
    for (const part of document.querySelectorAll("main, .panel, .skip")) {
      part.inert = Boolean(drawer) && part !== drawer;
    }
  }
}
