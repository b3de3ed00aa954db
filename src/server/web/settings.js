// The settings dialog. Its form in index.html defines the settings, and validates stored values.

import { byId } from "./dom.js";
import { warn, withdraw } from "./layout.js";

const VERSION = 1;
const SETTINGS_ITEM = "snug.settings";
const API_KEY_ITEM = "snug.key";

// Sends a "change" event when the user saves the settings.
export class Settings extends EventTarget {
  values = {};
  #dialog = byId("settings");
  #form = byId("settings-form");
  #fields = [...this.#form.querySelectorAll("input, select, textarea")];
  #numbers = this.#fields.filter((field) => field.type === "number");

  constructor() {
    super();
    this.#load();
    byId("settings-open").onclick = () => this.open();
    byId("settings-cancel").onclick = () => this.#dialog.close();
    byId("settings-defaults").onclick = () => this.#numbers.forEach((field) => (field.value = ""));
    this.#form.onsubmit = (event) => {
      event.preventDefault();
      this.#dialog.close();
      this.#readForm();
      this.#save();
      this.dispatchEvent(new Event("change"));
    };
    addEventListener("storage", ({ key }) => {
      if (key === SETTINGS_ITEM && !this.#dialog.open) this.#load();
    });
  }

  open() {
    this.#fillForm(this.values);
    if (this.values.key) byId("key-fields").hidden = false;
    this.#dialog.showModal();
  }

  askForKey() {
    byId("key-fields").hidden = false;
    this.open();
    this.#form.elements.key.select();
  }

  showDefaults(defaults) {
    for (const field of this.#numbers) {
      const value = defaults[field.name];
      if (value >= 0) field.placeholder = Number(value.toPrecision(6));
    }
  }

  // Returns the fields of a chat request that the user has set.
  parameters() {
    const set = this.#numbers.filter(({ name }) => this.values[name] !== "");
    const fields = Object.fromEntries(set.map(({ name }) => [name, Number(this.values[name])]));
    const { thinking } = this.values;
    if (thinking) fields.chat_template_kwargs = { enable_thinking: thinking === "on" };
    return fields;
  }

  #fillForm(values) {
    for (const field of this.#fields) {
      if (field.type === "checkbox") field.checked = values[field.name] === true;
      else field.value = values[field.name] ?? "";
      if (!field.validity.valid || field.selectedIndex < 0) field.value = "";
    }
  }

  #readForm() {
    for (const field of this.#fields) {
      this.values[field.name] = field.type === "checkbox" ? field.checked : field.value.trim();
    }
    document.documentElement.style.colorScheme = this.values.theme;
  }

  #load() {
    let stored = {};
    try {
      const text = localStorage.getItem(SETTINGS_ITEM);
      if (text !== null && JSON.parse(text).version !== VERSION) throw new RangeError();
      const key = localStorage.getItem(API_KEY_ITEM) ?? sessionStorage.getItem(API_KEY_ITEM);
      stored = { ...JSON.parse(text), key };
    } catch {
      warn("settings", "The stored settings cannot be read, so the defaults apply.");
    }
    this.#fillForm(stored);
    this.#readForm();
  }

  #save() {
    const { key, ...rest } = this.values;
    try {
      for (const storage of [localStorage, sessionStorage]) storage.removeItem(API_KEY_ITEM);
      if (key) (rest.rememberKey ? localStorage : sessionStorage).setItem(API_KEY_ITEM, key);
      localStorage.setItem(SETTINGS_ITEM, JSON.stringify({ version: VERSION, ...rest }));
      withdraw("settings");
    } catch {
      warn("settings", "The browser cannot store the settings. They last until this tab closes.");
    }
  }
}
