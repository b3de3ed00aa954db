// The entry point. It holds the open conversation and the running completion, and joins the views.

import { Completion } from "./api.js";
import { Composer } from "./composer.js";
import { announce, byId, isEscape } from "./dom.js";
import { notify, Panel, withdraw } from "./layout.js";
import { Settings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { Status } from "./status.js";
import { newConversation, newTurn, Store, titleFrom } from "./store.js";
import { Transcript } from "./transcript.js";

const SAVE_EVERY_MS = 3000;

const store = new Store();
const settings = new Settings();
const status = new Status(settings);
const sidebar = new Sidebar(store, { open, remove });
const sidebarPanel = new Panel("sidebar", "56rem");
const composer = new Composer({ send: (text) => ask(current.turns.length, text), stop });
const transcript = new Transcript({
  resend: ask,
  regenerate,
  shorten,
  sendAll,
  askForKey: () => settings.askForKey(),
});

// Maps a failed turn to the turns that it replaced, so that Undo still works after a retry.
const displaced = new WeakMap();
let blank = newConversation();
let current = conversationInAddress();
let completion = null;

// Returns the same empty conversation until it gets a turn, so that its draft is kept.
function blankConversation() {
  if (blank.turns.length > 0) blank = newConversation();
  return blank;
}

function conversationInAddress() {
  return store.conversations.get(location.hash.slice(1)) ?? blankConversation();
}

function show() {
  if (!store.conversations.has(current.id)) current = blankConversation();
  const hash = current.turns.length > 0 ? `#${current.id}` : "";
  if (hash !== location.hash) history.replaceState(null, "", location.pathname + hash);
  document.title = current.title ? `${current.title} · Snug` : "Snug";
  sidebar.show(current);
  showComposer();
  transcript.show(current, completion?.turn ?? null);
}

function showComposer() {
  composer.show(current, { busy: completion !== null, context: status.context });
}

function open(conversation) {
  current = conversation;
  show();
  sidebarPanel.closeDrawer();
  composer.focus();
}

function remove(conversation) {
  if (completion?.conversation === conversation) stop();
  store.remove(conversation.id);
  const undo = () => {
    withdraw("deleted");
    store.save(conversation);
    open(conversation);
  };
  notify("deleted", `Deleted “${conversation.title}”.`, { Undo: undo });
  sidebarPanel.closeDrawer();
  composer.focus();
}

function stop() {
  completion?.stop();
}

// Replaces the turns from `index` on by `prompt`. Returns false if an answer is still streaming.
function ask(index, prompt) {
  if (completion) {
    notify("busy", "An answer is still being written.", { "Stop it": stop });
    return false;
  }
  withdraw("replaced");
  const conversation = current;
  const { turns, firstSent } = conversation;
  const before = displaced.get(turns[index]) ?? { turns, firstSent };
  conversation.turns = [...turns.slice(0, index), newTurn(prompt)];
  if (firstSent > index) conversation.firstSent = 0;
  displaced.delete(turns.at(-1));
  conversation.title ||= titleFrom(prompt);
  conversation.updated = Date.now();
  generate(conversation).then(() => offerUndo(conversation, index, before));
  transcript.follow();
  composer.focus();
  return true;
}

// Offers Undo if a request failed or dropped later turns, but not if it only replaced one answer.
function offerUndo(conversation, index, before) {
  const replaced = before.turns.slice(index);
  const { turns } = conversation;
  const swapped = replaced.length === 1 && turns[index].answer;
  if (swapped || !replaced.some((turn) => turn.answer)) return;
  if (!turns[index].answer) displaced.set(turns[index], before);
  const undo = () => {
    withdraw("replaced");
    if (conversation.turns !== turns) return; // Another tab has changed the conversation.
    store.save(Object.assign(conversation, before));
  };
  notify("replaced", "The earlier answer and what followed it were replaced.", { Undo: undo });
}

async function generate(conversation) {
  completion = new Completion(conversation);
  const { turn } = completion;
  const save = () => (store.conversations.has(conversation.id) ? store.save(conversation) : show());
  store.inUse = conversation;
  store.save(conversation);
  const saving = setInterval(save, SAVE_EVERY_MS);
  await completion.stream(settings, () => transcript.scheduleRender());
  clearInterval(saving);
  completion = store.inUse = null;
  withdraw("busy");
  save();
  status.refresh();
  const spoken = conversation === current ? transcript.lastAnswerText() : Promise.resolve();
  spoken.then((text) => announce(turn.error || text || "The answer has ended."));
}

function regenerate() {
  ask(current.turns.length - 1, current.turns.at(-1).prompt);
}

// Stops sending the older half of the turns that are still sent, and asks again.
function shorten() {
  current.firstSent = Math.ceil((current.firstSent + current.turns.length - 1) / 2);
  regenerate();
}

function sendAll() {
  current.firstSent = 0;
  store.save(current);
}

new Panel("memory", "76rem");
store.addEventListener("change", show);
status.addEventListener("change", showComposer);
byId("new").onclick = () => open(blankConversation());
document.querySelector(".skip").onclick = (event) => {
  event.preventDefault();
  byId("prompt").focus();
};
addEventListener("hashchange", () => open(conversationInAddress()));
addEventListener("keydown", (event) => {
  if (isEscape(event) && !byId("settings").open) stop();
});
addEventListener("beforeunload", (event) => {
  if (completion) store.save(completion.conversation);
  if (store.unsaved.size > 0) event.preventDefault();
});
show();
composer.focus();
