// The list of conversations, with search, renaming, export and import.

import { button, byId, download, iconButton, isComposing, make, setText } from "./dom.js";
import { asMarkdown, fileName, plural } from "./format.js";
import { notify, warn, withdraw } from "./layout.js";

const MIN_SEARCHABLE_CONVERSATIONS = 8;
const MAX_IMPORT_BYTES = 64 * 1024 * 1024;

const mentions = ({ title, turns }, words) =>
  [title, ...turns.flatMap((turn) => [turn.prompt, turn.answer])].some((text) =>
    text.toLowerCase().includes(words),
  );

// An editor may have saved the file as UTF-16. FileReader chooses the encoding by the byte-order
// mark, whereas the standard for Blob.text always decodes UTF-8.
async function readText(file) {
  if (file.size > MAX_IMPORT_BYTES) throw new Error("it is larger than 64 MiB");
  const reader = new FileReader();
  reader.readAsText(file);
  await new Promise((resolve) => (reader.onloadend = resolve));
  if (reader.error) throw reader.error;
  // FileReader silently replaces invalid bytes, and the text then no longer has the file's size.
  const text = reader.result;
  const utf8Bytes = new Blob([text]).size;
  const sizes = [utf8Bytes, utf8Bytes + 3, 2 * text.length + 2];
  if (!sizes.includes(file.size)) throw new Error("it is not UTF-8 or UTF-16 text");
  return text;
}

export class Sidebar {
  #rows = new WeakMap();
  #current = null;

  constructor(store, { open, remove }) {
    Object.assign(this, { store, open, remove });
    byId("search").oninput = () => this.show(this.#current);
    byId("export-all").onclick = () => this.#exportAll();
    byId("import").onclick = () => byId("import-file").click();
    byId("import-file").onchange = ({ target }) => this.#import(target);
    store.addEventListener("copied", ({ detail }) => {
      notify("copied", `Another tab changed it too. This tab's is kept as “${detail.title}”.`);
    });
  }

  // Rows are kept and moved, so that focus and a rename in progress survive.
  show(current) {
    this.#current = current;
    const list = byId("conversations");
    const words = byId("search").value.trim().toLowerCase();
    const all = this.store.newestFirst();
    const listed = words ? all.filter((conversation) => mentions(conversation, words)) : all;
    const rows = listed.map((conversation) => this.#row(conversation));
    const kept = new Set(rows);
    for (const row of [...list.children]) if (!kept.has(row)) row.remove();
    rows.forEach((row, i) => row === list.children[i] || list.insertBefore(row, list.children[i]));
    byId("search").hidden = !words && all.length < MIN_SEARCHABLE_CONVERSATIONS;
    byId("export-all").disabled = all.length === 0;
    this.#reportUnsaved();
    this.#reportUnreadable();
  }

  #row(conversation) {
    if (!this.#rows.has(conversation)) {
      const row = make(
        "li",
        {},
        button("", () => this.open(conversation), "title"),
        iconButton("edit", "Rename", () => this.#rename(conversation, row)),
        iconButton("export", "Export as Markdown", () =>
          download(fileName(conversation.title, "md"), asMarkdown(conversation), "text/markdown"),
        ),
        iconButton("delete", "Delete", () => this.remove(conversation)),
      );
      this.#rows.set(conversation, row);
    }
    const row = this.#rows.get(conversation);
    const title = row.querySelector(".title");
    setText(title, conversation.title);
    title.title = conversation.title;
    title.setAttribute("aria-current", conversation === this.#current);
    row.classList.toggle("current", conversation === this.#current);
    return row;
  }

  #rename(conversation, row) {
    const input = make("input", { value: conversation.title, maxLength: 200, dir: "auto" });
    input.ariaLabel = "Title";
    const finish = (title) => {
      input.onblur = null;
      input.remove();
      row.classList.remove("renaming");
      if (!title || title === conversation.title) return;
      conversation.title = title;
      this.store.save(conversation);
    };
    input.onblur = () => finish(input.value.trim());
    input.onkeydown = (event) => {
      if (isComposing(event) || !["Enter", "Escape"].includes(event.key)) return;
      event.preventDefault();
      event.stopPropagation();
      finish(event.key === "Enter" && input.value.trim());
      row.querySelector(".title").focus();
    };
    row.classList.add("renaming");
    row.append(input);
    input.focus();
    input.select();
  }

  #exportAll() {
    download("snug-conversations.json", this.store.exportAll(), "application/json");
  }

  async #import(input) {
    const [file] = input.files;
    if (!file) return;
    try {
      const added = this.store.importAll(await readText(file));
      notify("import", `Imported ${plural(added, "new conversation")}.`);
    } catch (error) {
      notify("import", `${file.name} was not imported: ${error.message}.`);
    }
    input.value = "";
  }

  #reportUnsaved() {
    const { size } = this.store.unsaved;
    if (size === 0) return withdraw("unsaved");
    const text =
      `The browser's storage is full or off, so changes to ${plural(size, "conversation")} ` +
      "last only until this tab closes. Export them, or delete older ones to make room.";
    warn("unsaved", text, { "Export all": () => this.#exportAll() });
  }

  #reportUnreadable() {
    const { unreadable } = this.store;
    if (unreadable.size === 0) return withdraw("unreadable");
    const entries = () => [...unreadable.values()];
    const reasons = [...new Set(entries().map(({ reason }) => reason))].join(", or ");
    const text = `${plural(unreadable.size, "stored conversation")} cannot be read: ${reasons}.`;
    const raw = () => Array.from(entries(), (entry) => `${entry.text}\n`).join("");
    warn("unreadable", text, {
      "Download as stored": () => download("snug-unreadable.txt", raw(), "text/plain"),
      Delete: () => [...unreadable.keys()].forEach((id) => this.store.remove(id)),
    });
  }
}
