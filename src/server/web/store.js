// Stores each conversation under its own key in localStorage. A tab overwrites only a revision that
// it has seen: a conflict with another tab makes a copy, and an unreadable record is left alone.

const VERSION = 1;
const PREFIX = "snug.conversation.";
const FILE_FORMAT = "snug-conversations";
const TITLE_LENGTH = 60;

const TURN_DEFAULTS = {
  prompt: "",
  answer: "",
  reasoning: "",
  finish: "interrupted", // `finish` can also be "stop", "length", "stopped" or "error".
  error: "",
  errorKind: "",
  promptTokens: 0,
  answerTokens: 0,
  tokensPerSecond: 0,
  firstTokenSeconds: 0,
  thinkingSeconds: 0,
};

export const newTurn = (prompt) => ({ ...TURN_DEFAULTS, prompt });

// crypto.randomUUID is missing where the page is served over plain HTTP to another machine.
const randomId = () => crypto.getRandomValues(new Uint32Array(3)).join("-");

// `firstSent` is the index of the first turn that requests include.
export function newConversation() {
  return { id: randomId(), title: "", updated: Date.now(), firstSent: 0, turns: [] };
}

export function titleFrom(text) {
  const start = text.trim().slice(0, 4 * TITLE_LENGTH);
  const letters = Array.from(start.replace(/\s+/g, " "));
  return letters.slice(0, TITLE_LENGTH).join("") + (letters.length > TITLE_LENGTH ? "…" : "");
}

function readTurn(stored) {
  const turn = { ...TURN_DEFAULTS, ...stored };
  const wrong = Object.entries(TURN_DEFAULTS).some(
    ([key, like]) => typeof turn[key] !== typeof like,
  );
  if (wrong || typeof stored?.prompt !== "string") throw new Error("it is damaged");
  return turn;
}

function checkVersion(stored) {
  if (stored?.version > VERSION) throw new Error("a newer Snug wrote it");
  if (stored?.version !== VERSION) throw new Error("it is damaged");
}

function readContents(stored) {
  const { title, updated, firstSent = 0, turns } = stored ?? {};
  const valid = typeof title === "string" && Number.isFinite(updated) && Array.isArray(turns);
  if (!valid || !Number.isInteger(firstSent) || firstSent < 0) throw new Error("it is damaged");
  return { title, updated, firstSent, turns: turns.map(readTurn) };
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

const contentsOf = ({ title, updated, firstSent, turns }) => ({ title, updated, firstSent, turns });

// Sends a "change" event after any change, and "copied" with the copy that a conflict produced.
export class Store extends EventTarget {
  conversations = new Map();
  unreadable = new Map(); // Maps an id to the record's {text, reason}.
  unsaved = new Set();
  inUse = null; // The conversation being answered, which another tab's version must not replace.
  #seen = new Map(); // Maps an id to its last known {revision, ours}; `ours` if this tab wrote it.

  constructor() {
    super();
    try {
      const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
      for (const key of keys) this.#loadRecord(key.slice(PREFIX.length), localStorage.getItem(key));
    } catch {
      // The browser forbids storage. The sidebar warns about that at the first save.
    }
    addEventListener("storage", ({ key, newValue }) => {
      if (key?.startsWith(PREFIX)) this.#changedElsewhere(key.slice(PREFIX.length), newValue);
      const cleared = key === null ? [...this.conversations.keys()] : [];
      for (const id of cleared) this.#changedElsewhere(id, null);
    });
  }

  newestFirst() {
    return [...this.conversations.values()].sort((a, b) => b.updated - a.updated);
  }

  save(conversation) {
    this.#markUnsaved(conversation);
    this.#flush();
  }

  remove(id) {
    this.unsaved.delete(this.conversations.get(id));
    this.#forget(id);
    try {
      localStorage.removeItem(PREFIX + id);
    } catch {
      // Where storage is forbidden, nothing was stored.
    }
    this.#flush();
  }

  exportAll() {
    const conversations = this.newestFirst().map(contentsOf);
    return JSON.stringify({ format: FILE_FORMAT, version: VERSION, conversations }, null, 1);
  }

  // Imports every conversation of a file, or none if one is damaged. Returns how many were new.
  importAll(text) {
    const file = parse(text);
    if (file?.format !== FILE_FORMAT || !Array.isArray(file.conversations)) {
      throw new Error("it is not a file that “Export all” wrote");
    }
    checkVersion(file);
    const known = new Set(this.newestFirst().map((each) => JSON.stringify(contentsOf(each))));
    const added = file.conversations.map(readContents).filter((c) => !known.has(JSON.stringify(c)));
    for (const contents of added) this.#markUnsaved({ ...newConversation(), ...contents });
    this.#flush();
    return added.length;
  }

  #markUnsaved(conversation) {
    this.conversations.set(conversation.id, conversation);
    this.unsaved.add(conversation);
  }

  #forget(id) {
    for (const map of [this.conversations, this.unreadable, this.#seen]) map.delete(id);
  }

  #flush() {
    for (const conversation of this.unsaved) {
      try {
        this.#write(conversation);
        this.unsaved.delete(conversation);
      } catch {
        // Storage is full or forbidden. The conversation stays in `unsaved`, and the sidebar warns.
      }
    }
    this.dispatchEvent(new Event("change"));
  }

  #write(conversation) {
    const { id } = conversation;
    const stored = localStorage.getItem(PREFIX + id);
    if (stored !== null && (parse(stored)?.revision ?? null) !== this.#seen.get(id)?.revision) {
      this.#keepAsCopy(conversation);
      this.#loadRecord(id, stored);
    }
    const revision = randomId();
    const parent = this.#seen.get(conversation.id)?.revision;
    const record = { version: VERSION, revision, parent, ...contentsOf(conversation) };
    localStorage.setItem(PREFIX + conversation.id, JSON.stringify(record));
    this.#seen.set(conversation.id, { revision, ours: true });
  }

  #keepAsCopy(conversation) {
    this.conversations.delete(conversation.id);
    conversation.id = randomId();
    conversation.title += " (copy)";
    this.#markUnsaved(conversation);
    this.dispatchEvent(new CustomEvent("copied", { detail: conversation }));
  }

  #loadRecord(id, text) {
    try {
      const stored = parse(text);
      checkVersion(stored);
      const contents = readContents(stored);
      this.conversations.set(id, Object.assign(this.conversations.get(id) ?? { id }, contents));
      this.#seen.set(id, { revision: stored.revision ?? null, ours: false });
      this.unreadable.delete(id);
    } catch (error) {
      this.unreadable.set(id, { text, reason: error.message });
    }
  }

  #changedElsewhere(id, newValue) {
    const local = this.conversations.get(id);
    // A conversation with local changes is kept, and its next save detects the conflict.
    if (local && (local === this.inUse || this.unsaved.has(local))) return;
    if (newValue === null) {
      this.#forget(id);
    } else {
      // localStorage has no lock, so two tabs can each write before seeing the other.
      const seen = this.#seen.get(id);
      if (seen?.ours && parse(newValue)?.parent !== seen.revision) this.#keepAsCopy(local);
      this.#loadRecord(id, newValue);
    }
    this.#flush();
  }
}
