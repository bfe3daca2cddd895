// Calls to the JSON API, by addresses relative to the page.

import { queryString } from "./address.js";
import { setServerTime } from "./format.js";
import { parse } from "./json.js";
import { askForToken, token } from "./token.js";

const PATIENCE_MILLISECONDS = 30_000;

/** `type` is the API's name for the error, or Unreachable if the API did not answer. */
export class ApiError extends Error {
  constructor(type, message) {
    super(message);
    this.type = type;
  }
}

export const get = (path, query = {}, patience) => call(path + queryString(query), { patience });

/** `body` is an object, or JSON. */
export function post(path, query, body = {}, patience = undefined) {
  return call(path + queryString(query), {
    patience,
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: typeof body === "string" ? body : JSON.stringify(body),
  });
}

async function call(url, options) {
  for (;;) {
    const sent = token();
    const [response, text] = await send(url, options, sent);
    if (response.status !== 401) return read(response, text);
    if (sent === token()) await askForToken(sent !== null);
  }
}

async function send(url, options, bearer) {
  try {
    const response = await fetch(url, {
      ...options,
      headers: { ...options.headers, ...(bearer && { Authorization: `Bearer ${bearer}` }) },
      cache: "no-store",
      signal: AbortSignal.timeout(options.patience ?? PATIENCE_MILLISECONDS),
    });
    setServerTime(response.headers.get("Date"));
    return [response, await response.text()];
  } catch {
    const doubt = options.method ? " The change may or may not have been made." : "";
    throw new ApiError("Unreachable", `The server does not answer.${doubt}`);
  }
}

function read(response, text) {
  if (response.ok && !text) return null;
  if (!response.headers.get("Content-Type")?.includes("json")) {
    const type = response.status > 500 ? "Unreachable" : "BadAnswer";
    throw new ApiError(type, `The server answered with status ${response.status}, and no JSON.`);
  }
  const answer = parse(text);
  // Bad health has a bad status, and is an answer all the same.
  if (response.ok || answer?.ok === false) return answer;
  const { type = "BadAnswer", message = `Status ${response.status}` } = answer?.error ?? {};
  throw new ApiError(type, message);
}
