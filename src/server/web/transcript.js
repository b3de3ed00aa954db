// The turns of the open conversation. The view follows a streaming answer until the reader scrolls.

import { button, byId, copy, iconButton, isEscape, make, makeMessageBox, setText } from "./dom.js";
import { plural, threeDigits } from "./format.js";
import { MarkdownView } from "./markdown.js";

const FINISH_LABELS = {
  length: "Cut off by the token limit or the end of the context",
  stopped: "Stopped",
  interrupted: "Unfinished",
};

function copyButton(label, text) {
  const element = iconButton("copy", label, () =>
    copy(text(), (outcome) => {
      const icon = outcome === null ? "copy" : outcome === "Copied" ? "done" : "close";
      element.querySelector("use").setAttribute("href", `#icon-${icon}`);
    }),
  );
  return element;
}

function statistics(turn, streaming) {
  const empty = turn.finish === "stop" && !turn.answer.trim();
  const parts = [
    !streaming && (empty ? "The model ended without an answer" : FINISH_LABELS[turn.finish]),
    turn.answerTokens > 0 && plural(turn.answerTokens, "token"),
    turn.tokensPerSecond > 0 && `${threeDigits(turn.tokensPerSecond)} tokens/s`,
    turn.firstTokenSeconds > 0 && `first after ${threeDigits(turn.firstTokenSeconds)} s`,
  ];
  return parts.filter(Boolean).join(" · ");
}

// Shows one message of the user's and the answer to it.
class TurnView {
  #prompt = make("p", { className: "prompt", dir: "auto" });
  #summary = make("summary");
  #reasoning = new MarkdownView(make("div", { className: "markdown" }));
  #fold = make("details", { className: "reasoning" }, this.#summary, this.#reasoning.element);
  #answer = new MarkdownView(make("div", { className: "markdown answer" }));
  #waiting = make("div", { className: "waiting", role: "img", ariaLabel: "Waiting" });
  #error = make("div", { className: "error" });
  #figures = make("span", { className: "figures" });
  #truncationNote = make("p", { className: "cut" }, "Earlier messages are not sent. ");
  #errorShown = null;
  rendered = null; // This promise resolves once the answer's latest text is in the DOM.

  constructor(index, actions) {
    Object.assign(this, { index, actions });
    this.editButton = iconButton("edit", "Edit the message", () => this.#edit());
    this.againButton = iconButton("again", "Regenerate", actions.regenerate);
    this.copyButton = copyButton("Copy the answer", () => this.turn.answer);
    const tools = (...children) => make("div", { className: "tools" }, ...children);
    const roleHeading = (name) => make("h2", { className: "unseen" }, name);
    const copyPrompt = copyButton("Copy the message", () => this.turn.prompt);
    this.userMessage = make(
      "div",
      { className: "asked" },
      tools(copyPrompt, this.editButton),
      this.#prompt,
    );
    this.element = make(
      "article",
      { className: "turn" },
      this.#truncationNote,
      roleHeading("You"),
      this.userMessage,
      roleHeading("Assistant"),
      this.#fold,
      this.#answer.element,
      this.#waiting,
      this.#error,
      tools(this.copyButton, this.againButton, this.#figures),
    );
    this.#truncationNote.append(button("Send all", actions.sendAll, "link"));
    this.#fold.ontoggle = () => this.#showReasoning();
  }

  // `busy` says that some answer is streaming, and `streaming` that this turn's answer is.
  show(conversation, { streaming, busy }) {
    const turn = conversation.turns[this.index];
    const laterTurns = conversation.turns.length - 1 - this.index;
    Object.assign(this, { turn, streaming, laterTurns });
    setText(this.#prompt, turn.prompt);
    this.#showReasoning();
    this.rendered = this.#answer.show(turn.answer, streaming);
    this.#showError(laterTurns === 0 && !busy, this.index > conversation.firstSent);
    setText(this.#figures, statistics(turn, streaming));
    this.element.setAttribute("aria-busy", streaming);
    this.#truncationNote.hidden = this.index === 0 || this.index !== conversation.firstSent;
    this.#waiting.hidden = !streaming || Boolean(turn.answer || turn.reasoning);
    this.editButton.disabled = busy;
    this.copyButton.hidden = streaming || !turn.answer;
    this.againButton.hidden = busy || laterTurns > 0 || Boolean(turn.error);
  }

  #showReasoning() {
    const { reasoning, answer, thinkingSeconds } = this.turn;
    const thinking = this.streaming && !answer;
    this.#fold.hidden = !reasoning.trim();
    this.#fold.classList.toggle("thinking", thinking);
    const seconds = Math.max(1, Math.round(thinkingSeconds));
    setText(this.#summary, `${thinking ? "Thinking" : "Thought"} for ${seconds} s`);
    if (this.#fold.open) this.#reasoning.show(reasoning, thinking);
  }

  #showError(canRetry, canShorten) {
    const { error, errorKind } = this.turn;
    const state = JSON.stringify([error, canRetry, canShorten]);
    if (state === this.#errorShown) return;
    this.#errorShown = state;
    const tooLong = errorKind === "long";
    const remedies = [
      errorKind === "key" && button("Enter the key", this.actions.askForKey),
      tooLong && canShorten && button("Leave out earlier messages", this.actions.shorten),
      tooLong && button("Edit the message", () => this.#edit()),
      button("Try again", this.actions.regenerate),
    ];
    this.#error.hidden = !error;
    this.#error.replaceChildren(make("p", {}, error), ...remedies.filter((it) => canRetry && it));
  }

  #edit() {
    if (this.userMessage.hidden) return;
    const textarea = make("textarea", { value: this.turn.prompt, dir: "auto", rows: 1 });
    textarea.ariaLabel = "Edited message";
    const close = () => {
      form.remove();
      this.userMessage.hidden = false;
      this.editButton.focus();
    };
    const replaced = this.laterTurns ? ` and ${plural(this.laterTurns, "later exchange")}` : "";
    const buttons = make(
      "div",
      { className: "buttons" },
      make("span", {}, `Sending replaces the answer${replaced}.`),
      button("Cancel", close),
      make("button", { className: "button primary" }, "Send"),
    );
    const form = make("form", { className: "editor" }, textarea, buttons);
    form.onsubmit = (event) => {
      event.preventDefault();
      if (textarea.value.trim() && this.actions.resend(this.index, textarea.value)) close();
    };
    form.onkeydown = (event) => {
      if (isEscape(event)) close();
    };
    this.userMessage.hidden = true;
    this.userMessage.after(form);
    makeMessageBox(textarea);
    textarea.focus();
  }
}

const NEAR_END_PX = 24;
const MIN_PAUSE_MS = 30;
// The pause after a render is this many times as long as the render, to keep the page responsive.
const PAUSE_FACTOR = 4;

export class Transcript {
  #scroller = byId("scroller");
  #views = [];
  #conversation = null;
  #following = true;
  #scrollTop = 0;
  #timer = null;
  #nextRenderTime = 0;

  constructor(actions) {
    this.actions = actions;
    this.#scroller.onscroll = () => this.#scrolled();
    byId("latest").onclick = () => this.follow();
    byId("turns").addEventListener("rendered", () => {
      this.#scrolled(); // The scroll event of the reader's last move may be yet to come.
      if (this.#following) this.follow();
    });
    byId("turns").onclick = ({ target }) => {
      if (!target.matches(".copy-code")) return;
      const code = target.closest(".code").querySelector("code").textContent;
      copy(code, (outcome) => (target.textContent = outcome ?? "Copy"));
    };
  }

  // `streamingTurn` is the turn whose answer is streaming, in any conversation, or null.
  show(conversation, streamingTurn) {
    if (conversation !== this.#conversation) {
      this.#conversation = conversation;
      this.#following = true;
      this.#keepViews(0);
    }
    const { turns } = conversation;
    this.#keepViews(turns.length);
    turns.forEach((turn, i) => {
      this.#views[i] ??= new TurnView(i, this.actions);
      const state = { streaming: turn === streamingTurn, busy: streamingTurn !== null };
      this.#views[i].show(conversation, state);
      if (!this.#views[i].element.isConnected) byId("turns").append(this.#views[i].element);
    });
    byId("welcome").hidden = turns.length > 0;
    if (this.#following) this.follow();
  }

  scheduleRender() {
    this.#timer ??= setTimeout(async () => {
      this.#timer = null;
      const view = this.#views.at(-1);
      if (!view?.streaming) return;
      this.#scrolled();
      const start = performance.now();
      view.show(this.#conversation, { streaming: true, busy: true });
      if (this.#following) this.follow();
      await view.rendered;
      const end = performance.now();
      this.#nextRenderTime = end + Math.max(MIN_PAUSE_MS, PAUSE_FACTOR * (end - start));
    }, this.#nextRenderTime - performance.now());
  }

  async lastAnswerText() {
    const view = this.#views.at(-1);
    await view?.rendered;
    return view?.element.querySelector(".answer").innerText;
  }

  follow() {
    this.#following = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#scrollTop = this.#scroller.scrollTop;
    byId("latest").hidden = true;
  }

  #keepViews(count) {
    for (const view of this.#views.splice(count)) view.element.remove();
  }

  #scrolled() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    const distanceToEnd = scrollHeight - clientHeight - scrollTop;
    if (scrollTop < this.#scrollTop && distanceToEnd > 1) this.#following = false;
    else if (distanceToEnd < NEAR_END_PX) this.#following = true;
    this.#scrollTop = scrollTop;
    byId("latest").hidden = this.#following;
  }
}
