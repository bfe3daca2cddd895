// JSON whose numbers keep their digits, which JSON.parse cannot promise in every browser.

const TOKEN = /\s*("[^"\\]*(?:\\.[^"\\]*)*"|[^\s"[\]{},:]+|.)/y;
// An object would put the keys that look like numbers first.
const ORDER = Symbol("order");

/** A number that would not survive as a JavaScript one. */
class Digits {
  constructor(text) {
    this.text = text;
  }
  toString() {
    return this.text;
  }
}

export function parse(text) {
  TOKEN.lastIndex = 0;
  const next = () => TOKEN.exec(text)[1];

  function value(token) {
    if (token === "[") {
      const items = [];
      for (token = next(); token !== "]"; token = next()) {
        if (token !== ",") items.push(value(token));
      }
      return items;
    }
    if (token === "{") {
      const fields = Object.assign(Object.create(null), { [ORDER]: [] });
      for (token = next(); token !== "}"; token = next()) {
        if (token === ",") continue;
        const key = JSON.parse(token);
        next();
        fields[key] = value(next());
        fields[ORDER].push(key);
      }
      return fields;
    }
    const plain = JSON.parse(token);
    if (typeof plain !== "number") return plain;
    return String(plain) === token && Math.abs(plain) < 2 ** 53 ? plain : new Digits(token);
  }

  return value(next());
}

export function entries(object) {
  return (object[ORDER] ?? Object.keys(object)).map((key) => [key, object[key]]);
}

/** Indented, but for what fits on a short line. */
export function show(value, margin = "") {
  if (value instanceof Digits) return value.text;
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  const inner = `${margin}  `;
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const parts = Array.isArray(value)
    ? value.map((each) => show(each, inner))
    : entries(value).map(([key, each]) => `${JSON.stringify(key)}: ${show(each, inner)}`);
  const line = parts.join(", ");
  if (line.length <= 56 && !line.includes("\n")) return open + line + close;
  return `${open}\n${inner}${parts.join(`,\n${inner}`)}\n${margin}${close}`;
}

/** An object's JSON with one more field, whose JSON goes in as it was typed. */
export function withTyped(fields, name, typed) {
  try {
    JSON.parse(typed);
  } catch (error) {
    throw new Error(`The ${name} is not JSON (text needs "quotes"): ${error.message}`);
  }
  return `${JSON.stringify(fields).slice(0, -1)},${JSON.stringify(name)}:${typed}}`;
}
