// Requests to the server that served this page. Addresses are relative, so that a reverse proxy
// can serve the page under any path.

import { count } from "./format.js";

const PLAN_TIMEOUT_MS = 10_000;

// `kind` is "gone", "key", "busy", "long" or "other". The message is for the user.
class ServerError extends Error {
  constructor(kind, message) {
    super(message);
    this.kind = kind;
  }
}

function serverErrorOf(error, response, key) {
  const detail = typeof error?.message === "string" ? error.message : "";
  if (response.status === 401) {
    return new ServerError("key", `The server ${key ? "refused the" : "needs an"} API key.`);
  }
  if (response.status === 429) {
    const seconds = Number(response.headers.get("Retry-After"));
    const when = seconds > 0 ? `in ${seconds} s` : "in a moment";
    return new ServerError("busy", `The server is busy and its queue is full. Try again ${when}.`);
  }
  if (error?.prompt_tokens && error.context_tokens) {
    const [needed, context] = [error.prompt_tokens, error.context_tokens].map(count);
    const counts = `it has ${needed} tokens, and the context holds ${context}`;
    return new ServerError("long", `The conversation is too long: ${counts}.`);
  }
  if (error?.code === "context_length_exceeded" || response.status === 413) {
    return new ServerError("long", `The conversation is too long: ${detail || "it was refused"}.`);
  }
  const fallback = `it answered with status ${response.status}`;
  return new ServerError("other", `The server could not answer: ${detail || fallback}`);
}

async function fetchOk(path, key, options) {
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new ServerError("gone", "The server cannot be reached. Is “snug serve” still running?");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw serverErrorOf(body?.error, response, key);
}

// Yields the lines of a response body, and ends without an error if the connection breaks.
async function* linesOf(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  try {
    for (;;) {
      const { value } = await reader.read().catch(() => ({}));
      if (value === undefined) return;
      const lines = value.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      yield* lines;
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

export async function readPlan(key) {
  const response = await fetchOk("plan", key, { signal: AbortSignal.timeout(PLAN_TIMEOUT_MS) });
  return response.json();
}

async function* streamChat(request, key, signal) {
  const response = await fetchOk("v1/chat/completions", key, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  for await (const line of linesOf(response.body)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw serverErrorOf(chunk.error, response, key);
    yield chunk;
  }
  throw new ServerError("gone", "The connection to the server broke before the answer ended.");
}

// A turn that failed without an answer is left out, because its prompt may have been too long.
function messagesOf({ turns, firstSent }, system) {
  const earlier = turns.slice(firstSent, -1).filter((turn) => turn.answer || !turn.error);
  return [
    ...(system ? [{ role: "system", content: system }] : []),
    ...earlier.flatMap((turn) => [
      { role: "user", content: turn.prompt },
      { role: "assistant", content: turn.answer },
    ]),
    { role: "user", content: turns.at(-1).prompt },
  ];
}

// Requests the answer to a conversation's last turn, and fills in that turn as the answer streams.
export class Completion {
  #abort = new AbortController();
  #startTime = performance.now();
  #firstTokenTime = null;
  #deltaCount = 0;

  constructor(conversation) {
    this.conversation = conversation;
    this.turn = conversation.turns.at(-1);
  }

  stop() {
    this.#abort.abort();
  }

  async stream(settings, onChunk) {
    const { turn } = this;
    const request = {
      messages: messagesOf(this.conversation, settings.values.system),
      ...settings.parameters(),
    };
    try {
      for await (const chunk of streamChat(request, settings.values.key, this.#abort.signal)) {
        this.#applyChunk(chunk);
        onChunk();
      }
    } catch (error) {
      if (this.#abort.signal.aborted) turn.finish = "stopped";
      else
        Object.assign(turn, { finish: "error", error: error.message, errorKind: error.kind ?? "" });
    }
  }

  #applyChunk({ choices, usage, timings }) {
    const { turn } = this;
    const { delta, finish_reason: finish } = choices?.[0] ?? {};
    if (delta?.content || delta?.reasoning_content) this.#appendDelta(delta);
    if (finish) turn.finish = finish;
    if (usage) {
      turn.promptTokens = usage.prompt_tokens;
      turn.answerTokens = usage.completion_tokens;
    }
    if (timings?.predicted_per_second > 0) turn.tokensPerSecond = timings.predicted_per_second;
  }

  // Until the server reports its own timings, the speed counts each delta as one token.
  #appendDelta({ content, reasoning_content: reasoning }) {
    const { turn } = this;
    const now = performance.now();
    this.#firstTokenTime ??= now;
    const seconds = (now - this.#firstTokenTime) / 1000;
    if (!turn.answer) turn.thinkingSeconds = seconds;
    turn.answer += content ?? "";
    turn.reasoning += reasoning ?? "";
    turn.firstTokenSeconds = (this.#firstTokenTime - this.#startTime) / 1000;
    if (seconds > 0.2) turn.tokensPerSecond = this.#deltaCount / seconds;
    this.#deltaCount++;
  }
}
