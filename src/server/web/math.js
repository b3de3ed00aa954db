// Turns TeX into MathML nodes with KaTeX. MathML needs neither web fonts nor inline styles.

import "./libraries.js";
import { node } from "./tree.js";

const MAX_LENGTH = 4000;
const MAX_DEPTH = 48;
const OPTIONS = { output: "mathml", strict: "ignore", trust: false, maxSize: 10 };
// A formula that defines macros can expand to an exponential size.
const DEFINITION = /\\(?:[egx]?def|(?:future)?let|(?:new|renew|provide)command)(?![a-z])/;
const ATTRIBUTES = new Set(
  `accent accentunder columnalign depth display displaystyle fence height largeop linethickness
  lspace mathvariant maxsize minsize notation rspace scriptlevel separator stretchy voffset
  width`.split(/\s+/),
);
// Chromium ignores these values of mathvariant, so Unicode's mathematical letters stand in. Each
// row has the code point of "A", and the letters that Unicode keeps outside the alphabet's block.
const ALPHABETS = {
  "double-struck": [0x1d538, "ℂℍℕℙℚℝℤ"],
  script: [0x1d49c, "ℬℰℱℋℐℒℳℛℯℊℴ"],
  fraktur: [0x1d504, "ℭℌℑℜℨ"],
};

function inAlphabet(text, [firstCodePoint, exceptions]) {
  return text.replace(/[A-Za-z]/g, (letter) => {
    const index = parseInt(letter, 36) - 10 + (letter >= "a" ? 26 : 0);
    const exception = [...exceptions].find((it) => it.normalize("NFKC") === letter);
    return exception ?? String.fromCodePoint(firstCodePoint + index);
  });
}

// Converts a node of KaTeX's tree, which is an element, a text or a space.
function convert(source, depth, alphabet) {
  if (depth > MAX_DEPTH) throw new RangeError("The formula is nested too deeply.");
  const { type, attributes = {}, children, text, character, width } = source;
  if (text !== undefined) return alphabet ? inAlphabet(text, alphabet) : text;
  if (!children) return character ?? node("mspace", [], { width: `${width}em` });
  if (type === "semantics") return convert(children[0], depth);
  const nodes = children.flatMap((it) => convert(it, depth + 1, ALPHABETS[attributes.mathvariant]));
  const allowed = Object.entries(attributes).filter(([name]) => ATTRIBUTES.has(name));
  return type ? node(type, nodes, Object.fromEntries(allowed)) : nodes;
}

// Returns null for a formula that is invalid or beyond the limits, so that its source is shown.
export function mathNode(tex, displayMode) {
  if (tex.length > MAX_LENGTH || DEFINITION.test(tex)) return null;
  try {
    const math = convert(katex.__renderToDomTree(tex, { ...OPTIONS, displayMode }), 0);
    return node("span", math, { class: displayMode ? "formula" : "", dir: "ltr" });
  } catch {
    return null;
  }
}
