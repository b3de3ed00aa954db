// Shows the server's report from /plan: the model's name, the defaults and the memory panel.

import { readPlan } from "./api.js";
import { byId, make, setText } from "./dom.js";
import { count, plural, size, threeDigits } from "./format.js";
import { warn, withdraw } from "./layout.js";

const POLL_MS = 1000;
const RETRY_MS = 3000;
const SQUARES = 200;

// Splits the planned peak into parts. A `live` part is listed even while it has no bytes.
function partsOf({ plan, use }) {
  const inCache = (tokens) => Math.floor((plan.cache_bytes * tokens) / plan.cache_tokens);
  const active = inCache(use.cache_reserved_tokens);
  const reusable = Math.min(inCache(use.cache_reusable_tokens), plan.cache_bytes - active);
  return [
    ["weights", "Weights", plan.weight_bytes],
    ["stream", "Stream buffer", plan.stream_buffer_bytes],
    ["active", "Cache, held for answers", active, true],
    ["reusable", "Cache, kept for reuse", reusable, true],
    ["empty", "Cache, empty", plan.cache_bytes - active - reusable, true],
    ["scratch", "Scratch", plan.scratch_bytes],
    ["requests", "Requests", plan.server_bytes],
    ["overhead", "Overhead", plan.overhead_bytes - plan.server_bytes],
  ].map(([name, label, bytes, live]) => ({ name, label, bytes, live }));
}

// Returns the name of the part in each square. Even the smallest part gets one square, and the
// largest part absorbs the rounding.
function squaresOf(parts) {
  const total = parts.reduce((sum, part) => sum + part.bytes, 0);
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

// Draws the budget as a bar, and the planned peak as a grid of squares.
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
    this.#showPlan(report);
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
    for (const strip of [byId("budget-strip"), byId("memory-strip")]) {
      setShare(strip, "--resident", use.resident_bytes, plan.budget_bytes);
      setShare(strip, "--planned", plan.peak_bytes, plan.budget_bytes);
    }
    setText(byId("resident"), size(use.resident_bytes));
    setText(byId("memory-brief"), `${size(use.resident_bytes)} of ${size(plan.budget_bytes)}`);
    showRows(byId("budget"), [
      ["Resident", `at most ${size(use.peak_resident_bytes)} so far`, "highest"],
      ["Planned peak", size(plan.peak_bytes), "planned"],
      [`Budget (${plan.budget_bound_by})`, size(plan.budget_bytes), "budget"],
    ]);
  }

  #showPlan(report) {
    const parts = partsOf(report);
    squaresOf(parts).forEach((name, i) => (byId("squares").children[i].className = name));
    setText(byId("scale"), `${size(report.plan.peak_bytes / SQUARES)} a square`);
    const listed = parts.filter((part) => part.bytes > 0 || part.live);
    const rows = listed.map((part) => [part.label, size(part.bytes), part.name]);
    showRows(byId("parts"), rows);
  }

  #showActivity({ plan, use }) {
    const streamed = plan.streamed_bytes_per_token;
    const lookups = use.expert_hits_total + use.expert_misses_total;
    const cached = use.cache_reserved_tokens + use.cache_reusable_tokens;
    const rate = this.#diskRate(use.disk_read_bytes_total);
    showRows(byId("activity"), [
      ["Requests", `${use.requests_running} running, ${use.requests_waiting} waiting`],
      ["Cache", `${count(cached)} of ${count(plan.cache_tokens)} tokens`],
      ["Streamed from disk", streamed > 0 ? `${size(streamed)} a token` : "nothing"],
      streamed > 0 && ["Disk", `${size(rate)}/s, ${size(use.disk_read_bytes_total)} in all`],
      lookups > 0 && [
        "Experts in memory",
        `${threeDigits((100 * use.expert_hits_total) / lookups)}% of uses`,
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
