// The message box, with its buttons and the context gauge.

import { byId, fitHeight, hasTouchOnly, makeMessageBox, setText } from "./dom.js";
import { count } from "./format.js";

const NEARLY_FULL = 0.85;

export class Composer {
  #prompt = byId("prompt");
  #drafts = new WeakMap();
  #conversation = null;

  // `send(text)` returns false if it cannot take the message now, and the box then keeps the text.
  constructor({ send, stop }) {
    makeMessageBox(this.#prompt);
    this.#prompt.oninput = () => this.#edited();
    byId("stop").onclick = stop;
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      if (!this.#prompt.value.trim() || !send(this.#prompt.value)) return;
      this.#prompt.value = "";
      this.#edited();
    };
  }

  // On a phone, focus would raise the keyboard over the answer.
  focus() {
    if (!hasTouchOnly()) this.#prompt.focus();
  }

  show(conversation, { busy, context }) {
    if (conversation !== this.#conversation) {
      if (this.#conversation) {
        this.#drafts.set(this.#conversation, this.#prompt.value);
        this.#prompt.value = this.#drafts.get(conversation) ?? "";
      }
      this.#conversation = conversation;
      this.#edited();
    }
    if (document.activeElement === byId(busy ? "send" : "stop")) this.focus();
    byId("send").hidden = busy;
    byId("stop").hidden = !busy;
    this.#showContext(conversation, context);
  }

  #edited() {
    fitHeight(this.#prompt);
    byId("send").disabled = !this.#prompt.value.trim();
  }

  // Only the server can count tokens, so the gauge shows the usage of the last complete answer.
  #showContext({ turns }, context) {
    byId("context").hidden = !context;
    if (!context) return;
    const counted = turns.findLast((turn) => turn.promptTokens > 0);
    const used = counted ? counted.promptTokens + counted.answerTokens : 0;
    const text = `${count(used)} of ${count(context)} tokens`;
    const gauge = byId("context-gauge");
    gauge.style.setProperty("--used", Math.min(1, used / context));
    gauge.setAttribute("aria-valuemax", context);
    gauge.setAttribute("aria-valuenow", Math.min(used, context));
    gauge.setAttribute("aria-valuetext", text);
    byId("context").classList.toggle("full", used >= NEARLY_FULL * context);
    setText(byId("context-text"), text);
  }
}
