// The worker that turns Markdown into the nodes of tree.js, with marked, highlight.js and KaTeX.

import { lexBlocks, lexInline, MAX_DEPTH } from "./markdown-lexer.js";
import { mathNode } from "./math.js";
import { inStretches, node } from "./tree.js";

const SAFE_SCHEMES = ["http:", "https:", "mailto:"];
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", "#39": "'", nbsp: "\u00a0" };
const LANGUAGE_ALIASES = new Map(Object.entries({ cuda: "cpp", tsx: "typescript" }));
const UNCLOSED_TAGS = { "*": "em", _: "em", "**": "strong", __: "strong", "~~": "del" };
// Matches a link whose address is unfinished, or a mark that opens code or emphasis.
const UNCLOSED = /!?\[([^[\]]*)\]\([^\s()]*$|`+|(?<![\w*])(?:\*\*?|__?|~~)(?![*_~]*(?:\s|$))/;

const decodeEntities = (text) =>
  text.replace(/&(amp|lt|gt|quot|apos|#39|nbsp);/g, (_, name) => ENTITIES[name]);

function safeAddress(text) {
  try {
    const address = new URL(text);
    return SAFE_SCHEMES.includes(address.protocol) ? address.href : null;
  } catch {
    return null;
  }
}

// An image becomes a link, because fetching it would tell its host whatever the address holds.
function linkNodes(token, depth, inLink) {
  const href = safeAddress(decodeEntities(token.href));
  if (!href) return token.raw;
  const label =
    token.type === "image"
      ? [token.text ? `Image: ${decodeEntities(token.text)}` : "Image"]
      : inlineNodes(token.tokens, depth + 1, true);
  const attributes = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  return inLink ? label : node("a", label.length > 0 ? label : [href], attributes);
}

function inlineNodes(tokens, depth, inLink = false) {
  return tokens.flatMap((token) => {
    switch (depth < MAX_DEPTH ? token.type : "text") {
      case "em":
      case "strong":
      case "del":
        return node(token.type, inlineNodes(token.tokens, depth + 1, inLink));
      case "link":
      case "image":
        return linkNodes(token, depth, inLink);
      case "codespan":
        return node("code", [decodeEntities(token.text)]);
      case "formula":
        return mathNode(token.text, token.display) ?? token.raw;
      case "br":
        return node("br");
      case "escape":
        return token.raw.slice(1);
      default:
        return decodeEntities(token.raw);
    }
  });
}

// Text that is still streaming is shown as it will look once its marks are closed.
function streamingNodes(source, depth) {
  const text = source.replace(/[*_~]+$/, ""); // A mark at the very end may be incomplete.
  const tokens = lexInline(text);
  const masked = tokens.map(({ type, raw }) => (type === "text" ? raw : ".".repeat(raw.length)));
  const unclosed = depth < MAX_DEPTH && UNCLOSED.exec(masked.join(""));
  if (!unclosed) return inlineNodes(tokens, depth);
  const { 0: mark, 1: label, index } = unclosed;
  const nodes = inlineNodes(lexInline(text.slice(0, index)), depth);
  const rest = text.slice(index + mark.length);
  if (label) {
    const start = text.indexOf("[", index) + 1;
    return nodes.concat(inlineNodes(lexInline(text.slice(start, start + label.length)), depth));
  }
  if (!rest) return nodes;
  if (mark[0] === "`") return [...nodes, node("code", [rest])];
  return [...nodes, node(UNCLOSED_TAGS[mark], streamingNodes(rest, depth + 1))];
}

const inline = (text, streaming) =>
  inStretches(text, (part, isLast) =>
    streaming && isLast ? streamingNodes(part, 0) : inlineNodes(lexInline(part), 0),
  );

// Version 9 of highlight.js has no tree to offer, only a string of nested spans and escaped text.
function highlight(code, name) {
  const language = LANGUAGE_ALIASES.get(name) ?? name;
  if (!hljs.getLanguage(language)) return [code];
  const { value } = hljs.highlight(language, code, true);
  const nodes = [];
  const classes = [];
  for (const [text, opened] of value.matchAll(/<span class="([^"]*)">|<\/span>|[^<]+/g)) {
    if (opened !== undefined) classes.push(opened.startsWith("hljs-") ? opened : "");
    else if (text === "</span>") classes.pop();
    else if (!classes.at(-1)) nodes.push(decodeEntities(text));
    else nodes.push(node("span", [decodeEntities(text)], { class: classes.at(-1) }));
  }
  return nodes;
}

function codeBlock(language, code) {
  const coloured = inStretches(code, (part) => highlight(part, language.toLowerCase()));
  const copy = node("button", ["Copy"], { type: "button", class: "copy-code" });
  const head = node("div", [node("span", [language || "text"]), copy], { class: "code-head" });
  const body = node("pre", [node("code", coloured)], { tabindex: "0" });
  return node("div", [head, body], { class: "code", dir: "ltr" });
}

// marked turns leading tabs into four spaces, which would break a copied Makefile. This finds each
// line of `code` in the iterator `sourceLines`, and takes back the source's indentation.
function restoreTabs(code, sourceLines) {
  return code.replace(/^( *)(.+)$/gm, (line, spaces, content) => {
    let source;
    do source = sourceLines.next().value?.replace(/[\r\n]+$/, "");
    while (source !== undefined && !source.endsWith(content));
    const prefix = source?.slice(0, -content.length) ?? "";
    let start = prefix.length;
    let width = 0;
    while (start > 0 && width < spaces.length) width += prefix[--start] === "\t" ? 4 : 1;
    const indent = prefix.slice(start);
    return indent.replaceAll("\t", "    ") === spaces ? indent + content : line;
  });
}

function itemNode(item, streaming, sourceLines) {
  const blocks = blockNodes(item.tokens, streaming, () => sourceLines);
  if (!item.task) return node("li", blocks);
  const box = { type: "checkbox", disabled: "", "aria-label": item.checked ? "Done" : "To do" };
  if (item.checked) box.checked = "";
  return node("li", [node("input", [], box), ...blocks], { class: "task" });
}

function tableNode({ header, rows, align }, streaming) {
  const lastCell = rows.at(-1)?.findLast((cell) => cell.text);
  const row = (tag, cells) => {
    const cellNode = (cell, i) =>
      node(tag, inline(cell.text, streaming && cell === lastCell), { class: align[i] ?? "left" });
    return node("tr", cells.map(cellNode));
  };
  const body = rows.map((cells) => row("td", cells));
  const table = node("table", [node("thead", [row("th", header)]), node("tbody", body)]);
  return node("div", [table], { class: "table", tabindex: "0" });
}

// `streaming` says that more text will extend this block.
function blockNode(token, streaming, sourceLines) {
  switch (token.type) {
    case "heading": {
      // An answer's headings start at <h3>, because the page itself uses <h1> and <h2>.
      const attributes = { class: `level-${token.depth}`, dir: "auto" };
      return node(`h${Math.min(token.depth + 2, 6)}`, inline(token.text, streaming), attributes);
    }
    case "code": {
      const code = streaming ? token.text.replace(/(?:^|\n) *[`~]+$/, "") : token.text;
      const language = (token.lang ?? "").split(/\s/, 1)[0].slice(0, 24);
      return codeBlock(language, restoreTabs(code, sourceLines));
    }
    case "formula":
      return mathNode(token.text, true) ?? codeBlock("TeX", token.text);
    case "list": {
      const last = token.items.at(-1);
      const items = token.items.map((it) => itemNode(it, streaming && it === last, sourceLines));
      return token.ordered ? node("ol", items, { start: String(token.start) }) : node("ul", items);
    }
    case "blockquote": {
      const blocks = blockNodes(token.tokens, streaming, () => sourceLines);
      return node("blockquote", blocks);
    }
    case "table":
      return tableNode(token, streaming);
    case "hr":
      return node("hr");
    default:
      return node("p", inline(token.text.trim(), streaming), { dir: "auto" });
  }
}

// `sourceLinesOf(token)` returns an iterator over the lines of the source, from that block on.
function blockNodes(tokens, streaming, sourceLinesOf) {
  const visible = tokens.filter((token) => token.type !== "space");
  const blocks = [];
  let listIndent = Infinity;
  for (const token of visible) {
    const block = blockNode(token, streaming && token === visible.at(-1), sourceLinesOf(token));
    const indent = token.type === "list" ? token.raw.search(/\S/) : Infinity;
    // Models indent a sublist by two spaces even under "1. ", where CommonMark asks for three.
    if (indent < Infinity && indent >= listIndent + 2) {
      blocks.at(-1).children.at(-1).children.push(block);
    } else {
      blocks.push({ ...block, line: token.startsLine ? token.line : 0 });
      listIndent = indent;
    }
  }
  return blocks;
}

// Each returned block has the `offset` in `text` at which parsing can resume to produce that block
// and the later ones. The offset is 0 for a block that starts in the middle of a line.
function parse(text, streaming) {
  const lines = text.split(/(?<=\n|\r(?!\n))/);
  const offsets = [0];
  for (const line of lines) offsets.push(offsets.at(-1) + line.length);
  function* linesFrom({ line }) {
    while (line < lines.length) yield lines[line++];
  }
  const blocks = blockNodes(lexBlocks(text), streaming && !text.endsWith("\n"), linesFrom);
  return blocks.map((block) => ({ ...block, offset: offsets[block.line] }));
}

hljs.configure({ hideUpgradeWarningAcceptNoSupportOrSecurityUpdates: true });
onmessage = ({ data }) => {
  try {
    postMessage(parse(data.text, data.streaming));
  } catch {
    postMessage(null); // Deeply nested text can overflow the stack inside a library.
  }
};
postMessage("ready");
