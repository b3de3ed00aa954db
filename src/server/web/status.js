// Shows the server's report from /plan: the model's name, the defaults and the memory panel.

import { readPlan } from "./api.js";
import { byId, make, setText } from "./dom.js";
import { plural, size, threeDigits } from "./format.js";
import { warn, withdraw } from "./layout.js";

const POLL_MS = 1000;
const RETRY_MS = 3000;
const SQUARES = 200;

// Splits the KV cache that is in memory by what its tokens are for. Beside a device it has a fixed
// size. Otherwise it holds no empty pages, and those of running answers are the last to leave it.
function cacheOf({ plan, use }) {
  const held = use.cache_reserved_tokens + use.cache_reusable_tokens;
  const tokens = plan.devices.length > 0 ? plan.cache_tokens : held;
  const bytesOf = (part) => part && ((use.cache_bytes + use.spilled_bytes) * part) / tokens;
  const active = Math.min(Math.round(bytesOf(use.cache_reserved_tokens)), use.cache_bytes);
  const filled = Math.min(Math.round(bytesOf(held)), use.cache_bytes);
  return { active, reusable: filled - active, empty: use.cache_bytes - filled };
}

// Lists what Snug holds now. A `live` part is listed even while it has no bytes.
function partsOf({ plan, use }) {
  const cache = cacheOf({ plan, use });
  return [
    ["weights", "Weights", use.weight_bytes],
    ["stream", "Stream buffer", use.stream_buffer_bytes],
    ["active", "Cache, held for answers", cache.active, true],
    ["reusable", "Cache, kept for reuse", cache.reusable, true],
    ["empty", "Cache, empty", cache.empty],
    ["scratch", "Scratch", plan.scratch_bytes],
    ["requests", "Requests", plan.server_bytes],
    ["loan", "Borrowed for long requests", use.loan_bytes, true],
    ["overhead", "Overhead", plan.overhead_bytes - plan.server_bytes - plan.loan_bytes],
  ].map(([name, label, bytes, live]) => ({ name, label, bytes, live }));
}

const totalOf = (parts) => parts.reduce((sum, part) => sum + part.bytes, 0);

// Says how Snug has followed the machine's free memory, if it ever had to.
function machineNote({ shrinks_total: shrinks, regrowths_total: regrowths }) {
  if (shrinks === 0) return "";
  const times = (number) => (number === 1 ? "once" : plural(number, "time"));
  const grew = regrowths > 0 ? `, and grew back ${times(regrowths)}` : "";
  return `Snug shrank ${times(shrinks)} for other programs${grew}.`;
}

// Returns the name of the part in each square. Even the smallest part gets one square, and the
// largest part absorbs the rounding.
function squaresOf(parts) {
  const total = totalOf(parts);
  const counts = parts.map(
    ({ bytes }) => bytes && Math.max(1, Math.round((bytes / total) * SQUARES)),
  );
  counts[counts.indexOf(Math.max(...counts))] += SQUARES - counts.reduce((a, b) => a + b);
  return parts.flatMap((part, i) => Array(counts[i]).fill(part.name));
}

function setShare(element, name, part, whole) {
  element.style.setProperty(name, `${whole > 0 ? Math.min(100, (100 * part) / whole) : 0}%`);
}

// Fills a <dl> from rows of [label, value, class], skipping falsy rows. Only what differs is
// rewritten, so that the text can be selected.
function showRows(list, rows) {
  const visible = rows.filter(Boolean);
  while (list.children.length > visible.length) list.lastChild.remove();
  visible.forEach(([label, value, className = ""], i) => {
    const row = list.children[i] ?? list.appendChild(make("div", {}, make("dt"), make("dd")));
    row.className = className;
    setText(row.firstChild, label);
    setText(row.lastChild, value);
  });
}

function deviceView({ name, description, layers, planned_bytes: planned, budget_bytes: budget }) {
  const strip = make("div", { className: "strip" });
  setShare(strip, "--resident", planned, budget);
  const detail = `${size(planned)} planned of ${size(budget)}, ${plural(layers, "layer")}`;
  const title = make("h3", {}, `${name} `, make("span", {}, description));
  return make("section", { className: "device" }, title, strip, make("p", {}, detail));
}

// Shows one rank of a cluster like a device. The rest of the panel describes rank 0.
function rankView({ host, layers, peak_bytes, budget_bytes }, rank) {
  const name = `Rank ${rank}`;
  return deviceView({ name, description: host, layers, planned_bytes: peak_bytes, budget_bytes });
}

// Draws the budget as a bar, and what Snug holds now as a grid of squares.
class MemoryView {
  #shownDevices = "";
  #lastRead = null;

  constructor() {
    byId("squares").append(...Array.from({ length: SQUARES }, () => make("i")));
  }

  show(report) {
    document.body.classList.remove("stale");
    setText(byId("stale-note"), "");
    byId("memory-figures").hidden = false;
    this.#showBudget(report);
    this.#showParts(report);
    this.#showDisk(report);
    this.#showActivity(report);
    const { devices, ranks = [] } = report.plan;
    const shown = JSON.stringify([devices, ranks]);
    if (shown !== this.#shownDevices)
      byId("devices").replaceChildren(...devices.map(deviceView), ...ranks.map(rankView));
    this.#shownDevices = shown;
  }

  showStale(state) {
    document.body.classList.add("stale");
    setText(byId("memory-brief"), state);
    const detail = byId("memory-figures").hidden ? "No figures yet" : "These figures are old";
    setText(byId("stale-note"), `${state}. ${detail}.`);
  }

  #showBudget({ plan, use }) {
    const allowed = Math.min(use.allowed_bytes, use.budget_bytes);
    for (const strip of [byId("budget-strip"), byId("memory-strip")]) {
      setShare(strip, "--resident", use.resident_bytes, use.budget_bytes);
      setShare(strip, "--planned", Math.min(plan.peak_bytes, allowed), use.budget_bytes);
      setShare(strip, "--allowed", allowed, use.budget_bytes);
    }
    setText(byId("resident"), size(use.resident_bytes));
    setText(byId("memory-brief"), `${size(use.resident_bytes)} of ${size(allowed)}`);
    showRows(byId("budget"), [
      ["Resident", `at most ${size(use.peak_resident_bytes)} so far`, "highest"],
      ["Planned peak", size(plan.peak_bytes), "planned"],
      [`Budget (${plan.budget_bound_by})`, size(use.budget_bytes), "budget"],
      allowed < use.budget_bytes && [
        "Taken by other programs",
        size(use.budget_bytes - allowed),
        "taken",
      ],
    ]);
    setText(byId("machine-note"), machineNote(use));
  }

  #showParts(report) {
    const parts = partsOf(report);
    squaresOf(parts).forEach((name, i) => (byId("squares").children[i].className = name));
    setText(byId("scale"), `${size(totalOf(parts) / SQUARES)} a square`);
    const listed = parts.filter((part) => part.bytes > 0 || part.live);
    const rows = listed.map((part) => [part.label, size(part.bytes), part.name]);
    showRows(byId("parts"), rows);
  }

  #showDisk({ use }) {
    const streamed = use.streamed_bytes_per_token;
    const read = use.disk_read_bytes_total + use.spill_read_bytes_total;
    const rate = this.#diskRate(read);
    showRows(byId("disk"), [
      ["Weights, streamed", streamed > 0 ? `${size(streamed)} a token` : "nothing"],
      ["Cache, spilled", use.spilled_bytes > 0 ? size(use.spilled_bytes) : "nothing"],
      read > 0 && ["Read", `${size(rate)}/s, ${size(read)} in all`],
    ]);
  }

  #showActivity({ plan, use }) {
    const lookups = use.expert_hits_total + use.expert_misses_total;
    const guesses = use.draft_tokens_total;
    showRows(byId("activity"), [
      ["Requests", `${use.requests_running} running, ${use.requests_waiting} waiting`],
      use.requests_paused > 0 && ["Paused for memory", plural(use.requests_paused, "request")],
      ["Cache", plural(use.cache_reserved_tokens + use.cache_reusable_tokens, "token")],
      lookups > 0 && [
        "Experts in memory",
        `${threeDigits((100 * use.expert_hits_total) / lookups)}% of uses`,
      ],
      plan.drafter && ["Drafter", plan.drafter],
      guesses > 0 && [
        "Guesses accepted",
        `${threeDigits((100 * use.accepted_draft_tokens_total) / guesses)}%`,
      ],
      ["CPU", `${plural(plan.threads, "thread")}, ${plan.kernels}`],
    ]);
  }

  #diskRate(bytes) {
    const last = this.#lastRead;
    this.#lastRead = { bytes, time: performance.now() };
    return last && bytes > last.bytes
      ? (1000 * (bytes - last.bytes)) / (this.#lastRead.time - last.time)
      : 0;
  }
}

// Polls the server while the page is visible, and sends a "change" event with each new report.
export class Status extends EventTarget {
  context = 0;
  #memory = new MemoryView();
  #timer = null;
  #latest = null;

  constructor(settings) {
    super();
    this.settings = settings;
    settings.addEventListener("change", () => this.refresh());
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh());
    this.refresh();
  }

  async refresh() {
    clearTimeout(this.#timer);
    const request = (this.#latest = readPlan(this.settings.values.key));
    const outcome = await request.catch((error) => error);
    if (request !== this.#latest) return;
    const failed = outcome instanceof Error;
    this.#timer = setTimeout(() => document.hidden || this.refresh(), failed ? RETRY_MS : POLL_MS);
    if (failed) this.#failed(outcome);
    else this.#show(outcome);
  }

  #failed({ kind, message }) {
    this.#memory.showStale(kind === "key" ? "Locked" : "Offline");
    const actions = kind === "key" ? { "Enter the key": () => this.settings.askForKey() } : {};
    warn("server", message, actions);
  }

  #show(report) {
    const { model, plan, defaults } = report;
    if (model.chat) withdraw("server");
    else warn("server", "This model has no chat template. Serve it with --chat-template-file.");
    setText(byId("model"), model.name);
    setText(
      byId("welcome-detail"),
      `${model.name} is ready. It needs at most ${size(plan.peak_bytes)} of memory, ` +
        "however long you talk.",
    );
    this.settings.showDefaults(defaults);
    this.#memory.show(report);
    this.context = plan.context;
    this.dispatchEvent(new Event("change"));
  }
}
