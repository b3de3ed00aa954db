// Formats numbers, byte sizes, file names and exported conversations.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

export const count = (number) => number.toLocaleString("en-US");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const threeDigits = (number) =>
  number.toFixed(number >= 99.95 ? 0 : number >= 9.995 ? 1 : 2);

export function size(bytes) {
  let unit = 0;
  for (; bytes >= 1024 && unit < UNITS.length - 1; unit++) bytes /= 1024;
  return `${unit === 0 ? Math.round(bytes) : threeDigits(bytes)}\u00a0${UNITS[unit]}`;
}

export function asMarkdown({ title, turns }) {
  const quoted = (text) => text.trim().replace(/^/gm, "> ");
  const parts = turns.flatMap(({ prompt, reasoning, answer }) => [
    "## You",
    prompt,
    "## Assistant",
    reasoning && quoted(reasoning),
    answer,
  ]);
  return [`# ${title}`, ...parts].filter(Boolean).join("\n\n") + "\n";
}

export function fileName(title, extension) {
  const words = title.match(/[\p{L}\p{M}\p{N}]+/gu) ?? ["conversation"];
  return `${words.slice(0, 8).join("-")}.${extension}`;
}
