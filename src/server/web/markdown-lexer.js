// Adapts marked's lexer to what models write: TeX is recognised, and HTML is only text.

import "./libraries.js";

export const MAX_DEPTH = 12;
const MAX_COLUMNS = 64;

// A formula whose opening mark has a line to itself ends at the closing mark or at a blank line.
const FORMULA_BLOCK = /^ {0,3}(?:\$\$|\\\[) *(?=\n|$)([^]*?)(?:(?:\$\$|\\\]) *|(?=\n *\n)|$)/;
const FORMULA_LINE = /\n {0,3}(?:\$\$|\\\[) *(?:\n|$)/;
const DISPLAY_FORMULA = /^\$\$([^$`]+)\$\$|^\\\[([^`]+?)\\\]/;
const INLINE_FORMULAS = [
  /^\\\(([^`]+?)\\\)/,
  // "$5 and $10" is text, because a closing dollar neither follows a space nor precedes a word.
  /^\$(?!\s)((?:[^$`\\\n]|\\.)+)(?<![\s(])\$(?![\w{(])/,
  // With spaces inside the dollars, a formula must be one letter or contain a sign of TeX.
  /^\$ ([a-z]|[^$`\n]*[\\^_=][^$`\n]*) \$(?!\w)/i,
];
const BARE_ADDRESS = /^https?:\/\/[^\s<>[\]`"，。、；：！？（）]+/;
// A Chinese, Japanese or Korean letter that follows a closing mark such as ":**".
const LETTER_AFTER_EMPHASIS = /(?<=[!-)+-/:-@]\*{1,3})[\u3040-\u9fff\uac00-\ud7af]/g;

// Emphasis marks are ignored inside these spans. marked's own pattern also covers HTML tags, which
// would lose the emphasis in "1 < 2 **so** 2 > 1".
marked.Lexer.rules.inline.gfm.blockSkip = /\[[^\]]*\]\([^)]*\)|`[^`]*`|<\w+:[^\s>]*>/g;

function formulaToken(match, display) {
  if (!match) return undefined;
  return { type: "formula", raw: match[0], text: (match[1] ?? match[2]).trim(), display };
}

function inlineExtension(source, tokens) {
  if (source[0] === "<") {
    const lineBreak = /^<br ?\/?>/i.exec(source);
    return lineBreak && { type: "br", raw: lineBreak[0] };
  }
  if (source[0] !== "$" && source[0] !== "\\") return undefined;
  if (source[0] === "$" && /[\w$]/.test(tokens.at(-1)?.raw.at(-1) ?? "")) return undefined;
  const inline = INLINE_FORMULAS.map((pattern) => pattern.exec(source)).find(Boolean);
  return formulaToken(DISPLAY_FORMULA.exec(source), true) ?? formulaToken(inline, false);
}

// Each method returns the token at the start of `source`, or nothing to let the next rule try.
class Tokenizer extends marked.Tokenizer {
  #depth = 0;

  // HTML stays text. So do reference links, whose definitions could change a finished block.
  html() {}
  tag() {}
  def() {}

  // marked skips only spaces, and would make a paragraph of a tab that trails a list.
  space(source) {
    const blank = /^(?:[^\S\n]*(?:\n|$))+/.exec(source)?.[0];
    return blank && { type: "space", raw: blank };
  }

  #nested(tokenize) {
    if (this.#depth === MAX_DEPTH) return undefined;
    this.#depth++;
    const token = tokenize();
    this.#depth--;
    return token;
  }

  blockquote(source) {
    return this.#nested(() => super.blockquote(source));
  }

  list(source) {
    return this.#nested(() => super.list(source));
  }

  // marked recognises an unclosed fence only if the text ends in a newline.
  fences(source) {
    if (!/^ {0,3}(?:```|~~~)/.test(source)) return undefined;
    return super.fences(source.endsWith("\n") ? source : `${source}\n`);
  }

  // A table ends at a line without a bar. Its width is limited because marked pads every row.
  table(source) {
    const [rows, header] = /^(.*\|.*)\n(?:.*\|.*(?:\n|$))+/.exec(source) ?? [];
    return rows && header.split("|").length <= MAX_COLUMNS + 2 && super.table(rows);
  }

  #paragraphSource(source) {
    return this.rules.block.paragraph.exec(source)?.[0].split(FORMULA_LINE, 1)[0] ?? "";
  }

  paragraph(source) {
    return super.paragraph(this.#paragraphSource(source));
  }

  // marked sees only one paragraph, or an underline would make lists and code above it a heading.
  lheading(source) {
    const nextLineEnd = source.indexOf("\n", this.#paragraphSource(source).length + 1);
    return super.lheading(nextLineEnd < 0 ? source : source.slice(0, nextLineEnd + 1));
  }

  // 2*3*4 is arithmetic, and emphasis may end without a space in scripts that have no spaces.
  emStrong(source, masked, previous = "") {
    if (!/^[*_]/.test(source) || (/\d/.test(previous) && /^\*+\d/.test(source))) return undefined;
    return super.emStrong(source, masked.replace(LETTER_AFTER_EMPHASIS, " "), previous);
  }

  // Only two tildes strike text out, because models write one for "about", as in "~5".
  del(source) {
    return source.startsWith("~~") ? super.del(source) : undefined;
  }

  url(source) {
    const address = BARE_ADDRESS.exec(source);
    return address && super.url(address[0]);
  }
}

function newLexer(...blockExtensions) {
  const extensions = {
    block: [...blockExtensions, (source) => formulaToken(FORMULA_BLOCK.exec(source), true)],
    inline: [inlineExtension],
    startInline: [(source) => source.indexOf("$")],
  };
  return new marked.Lexer({ gfm: true, tokenizer: new Tokenizer(), extensions });
}

export const lexInline = (text) => newLexer().inlineTokens(text);

// Returns the block tokens of `text`, with their inline content left as source. Each has the index
// of its first `line`, and `startsLine` unless it follows a formula on that line.
export function lexBlocks(text) {
  const blocks = [];
  const positions = [];
  let previous = "";
  let line = 0;
  // marked calls this before each block. Offsets would be wrong, since marked rewrites tabs.
  const countLines = (source, tokens) => {
    if (tokens !== blocks) return;
    const consumed = previous.slice(0, -source.length).split("\n");
    line += consumed.length - 1;
    positions[blocks.length] = { line, startsLine: consumed.at(-1) === "" };
    previous = source;
  };
  newLexer(countLines).blockTokens(text.replace(/\r\n?/g, "\n"), blocks);
  return blocks.map((token, i) => ({ ...token, ...positions[i] }));
}
