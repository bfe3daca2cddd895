// Conditions on attributes: from what is typed or clicked to the API's `where`, and back to words.

import { show } from "./json.js";

const SIGN = /<=|>=|[<>=~]/;
// A comma, an "and" or a space ends a condition only before the name and the sign of the next.
const QUOTED_OR_BREAK = /"(?:[^"\\]|\\.)*"|(?:\s*,\s*|\s+)(?:and\s+)?(?=[^\s,<>=~"]+\s*[<>=~])/gi;
const TIME = /^\d{4}-\d\d-\d\d[T ][\d:.]+(Z|[+-][\d:]+)$/;

function parts(condition) {
  const found = SIGN.exec(condition);
  if (!found) return [condition, "", ""];
  const value = condition.slice(found.index + found[0].length);
  return [condition.slice(0, found.index).trim(), found[0], value.trim()];
}

/** Throws for what the API would take as plain text, though it was hardly meant so. */
export function splitConditions(typed) {
  const text = typed.replace(/^[\s,]+|[\s,]+$/g, "");
  const conditions = [];
  let from = 0;
  for (const { 0: found, index } of text.matchAll(QUOTED_OR_BREAK)) {
    const before = text.slice(from, index);
    if (found.startsWith('"') || !parts(before)[2]) continue;
    conditions.push(before);
    from = index + found.length;
  }
  return [...conditions, text.slice(from)].filter(Boolean).map(checked);
}

function checked(condition) {
  const [name, sign, value] = parts(condition);
  const refuse = (why) => {
    throw new Error(`${condition}: ${why}`);
  };
  if (!name || !value) refuse("write name=value, name~item or name>=10.");
  if (/^"(?:[^"\\]|\\.)*"$/.test(value) && !name.endsWith("!")) return name + sign + value;
  if (name.endsWith("!") || /^[<>=~]/.test(value)) refuse("the signs are =, <, <=, >, >= and ~.");
  if (/,|\sor$/i.test(value))
    refuse('a condition has one value, and all must hold. Text with a comma needs "quotes".');
  if (/^['"]/.test(value)) refuse('quotes must be "double", and around the whole value.');
  return name + sign + value;
}

/** The condition that finds the runs with this value, if one can be written. */
export function conditionFor(name, value, isTime) {
  if (Array.isArray(value) || SIGN.test(name) || name !== name.trim()) return null;
  // Quotes are dropped only where the filter would still read the value as text.
  const isWord = typeof value === "string" && /^(?!true$|false$|null$)[a-z][\w.@-]*$/i.test(value);
  return `${name}=${isTime || isWord ? value : show(value)}`;
}

/** A value matches only its own type, so an empty list has to say which type was looked for. */
export function inWords(condition) {
  const [name, sign, text] = parts(condition);
  let value = text;
  try {
    value = JSON.parse(text);
  } catch {
    if (TIME.test(text)) return `${name} ${sign} the time ${text}`;
  }
  if (typeof value === "string")
    return `${name} ${sign === "~" ? "is a list with" : sign} the text ${JSON.stringify(value)}`;
  if (sign === "~") return `${name} is a list with the text "${text}"`;
  return `${name} ${sign} ${typeof value === "number" ? "the number " : ""}${text}`;
}
