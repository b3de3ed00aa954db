// Shows Markdown in an element while the text streams in. The libraries take quadratic or
// exponential time on some texts, so they run in a worker that is stopped when it takes too long.

import { patchChildren } from "./dom.js";
import { inStretches, node } from "./tree.js";

const PARSE_TIMEOUT_MS = 2000;
// This many last blocks are parsed again, since more text can change them or join them.
const OPEN_BLOCKS = 2;

// The content policy accepts a worker's address only from a Trusted Types policy.
const address = { createScriptURL: () => new URL("markdown-worker.js", import.meta.url).href };
const addressPolicy = globalThis.trustedTypes?.createPolicy("markdown-worker", address) ?? address;

// Resolves to null if the worker cannot load, as in a build without the libraries.
function startWorker() {
  const worker = new Worker(addressPolicy.createScriptURL(""), { type: "module" });
  return new Promise((resolve) => {
    worker.onmessage = () => resolve(worker);
    worker.onerror = () => resolve(null);
  });
}

let idleWorker = startWorker();

// Resolves to the blocks of `text`, or to null if there is no worker, or it failed or timed out.
// Requests queue behind each other, so that each has the whole timeout to itself.
function parse(text, streaming) {
  const { promise: blocks, resolve } = Promise.withResolvers();
  idleWorker = idleWorker.then(async (worker) => {
    if (!worker) return resolve(null);
    setTimeout(resolve, PARSE_TIMEOUT_MS, null);
    worker.onmessage = ({ data }) => resolve(data);
    worker.postMessage({ text, streaming });
    if (await blocks) return worker;
    worker.terminate();
    return startWorker();
  });
  return blocks;
}

function plainBlock(text) {
  const stretches = inStretches(text, (part) => [part]);
  return node("p", stretches, { class: "plain", dir: "auto" });
}

// The element sends a bubbling "rendered" event after each change, and is aria-busy until then.
export class MarkdownView {
  #latest = { text: "", streaming: false };
  #rendered = this.#latest;
  #rendering = null;
  #openBlocks = [];
  #lastFinalElement = null;
  #parseFailed = false; // After a failure the rest stays plain, so a text times out only once.
  finalLength = 0; // The blocks in this many leading characters are never parsed again.

  constructor(element) {
    this.element = element;
  }

  // `streaming` says that more text will follow. Resolves once the element shows the latest text.
  async show(text, streaming = false) {
    if (text !== this.#latest.text || streaming !== this.#latest.streaming) {
      this.#latest = { text, streaming };
      this.#rendering ??= this.#renderLatest();
    }
    await this.#rendering;
  }

  async #renderLatest() {
    this.element.ariaBusy = true;
    while (this.#rendered !== this.#latest) await this.#render(this.#latest);
    this.element.ariaBusy = this.#rendering = null;
  }

  async #render(request) {
    if (!request.text.startsWith(this.#rendered.text)) {
      this.element.replaceChildren();
      this.#openBlocks = [];
      this.#lastFinalElement = null;
      this.#parseFailed = false;
      this.finalLength = 0;
    }
    const rest = request.text.slice(this.finalLength);
    const parsed = await (rest ? !this.#parseFailed && parse(rest, request.streaming) : []);
    this.#parseFailed = !parsed;
    const blocks = parsed || [plainBlock(rest)];
    const { element } = this;
    const first = this.#lastFinalElement ? this.#lastFinalElement.nextSibling : element.firstChild;
    patchChildren(element, first, this.#openBlocks, blocks);

    this.#openBlocks = blocks;
    if (blocks.length > OPEN_BLOCKS && blocks.at(-OPEN_BLOCKS).offset > 0) {
      this.#openBlocks = blocks.slice(-OPEN_BLOCKS);
      this.finalLength += this.#openBlocks[0].offset;
      this.#lastFinalElement = element.children[element.children.length - OPEN_BLOCKS - 1];
    }
    this.#rendered = request;
    element.dispatchEvent(new Event("rendered", { bubbles: true }));
  }
}
