// The tree that the Markdown worker sends to the page. A node is a string, which is shown as text,
// or {tag, attributes, children}. Tags and attribute names never come from an answer.

const MAX_STRETCH = 16_000;

export const node = (tag, children = [], attributes = {}) => ({ tag, attributes, children });

// Browsers take quadratic time to lay out one stretch of text, so a very long text is cut into
// several, after a line or a word if possible. `convert(part, isLast)` returns a part's nodes.
export function inStretches(text, convert) {
  if (text.length <= MAX_STRETCH) return convert(text, true);
  const stretches = [];
  for (let start = 0; start < text.length; ) {
    let part = text.slice(start, start + MAX_STRETCH);
    const isLast = start + part.length === text.length;
    const ends = [part.lastIndexOf("\n"), part.lastIndexOf(" ")];
    const end = ends.find((index) => index > MAX_STRETCH / 2);
    if (!isLast) part = end ? part.slice(0, end + 1) : part.replace(/[\ud800-\udbff]$/, "");
    stretches.push(node("span", convert(part, isLast), { class: "stretch" }));
    start += part.length;
  }
  return stretches;
}
