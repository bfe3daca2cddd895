// Times, lengths of time and counts in words.

const UNITS = [
  ["d", 86_400_000],
  ["h", 3_600_000],
  ["min", 60_000],
  ["s", 1000],
];
let skew = 0;

/** "Ago" is by the server's clock, where the two disagree by more than a header's precision. */
export function setServerTime(header) {
  const difference = Date.parse(header) - Date.now();
  skew = Math.abs(difference) > 5000 ? difference : 0;
}

export const now = () => Date.now() + skew;
export const count = (number) => number.toLocaleString("en-US");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function duration(milliseconds) {
  if (milliseconds < 999.5) return `${+milliseconds.toFixed(milliseconds < 10 ? 1 : 0)} ms`;
  if (milliseconds < 10_000) return `${+(milliseconds / 1000).toFixed(1)} s`;
  const place = UNITS.findIndex(([, size]) => milliseconds >= size);
  const [[unit, size], [smallUnit, smallSize] = []] = UNITS.slice(place);
  const rest = Math.floor((milliseconds % size) / smallSize);
  return `${count(Math.floor(milliseconds / size))} ${unit}${rest ? ` ${rest} ${smallUnit}` : ""}`;
}

/** In full, for a length that somebody has chosen. */
export function interval(milliseconds) {
  let left = Math.round(milliseconds * 1000) / 1000;
  const parts = UNITS.map(([unit, size]) => {
    const whole = Math.floor(left / size);
    left -= whole * size;
    return whole && `${count(whole)} ${unit}`;
  });
  return [...parts, left && `${+left.toFixed(3)} ms`].filter(Boolean).join(" ");
}

/** To the second, for a length that is still growing or shrinking. */
export function roughly(milliseconds) {
  return milliseconds < 1000 ? "<1 s" : duration(milliseconds - (milliseconds % 1000));
}

export function relative(time) {
  const ahead = new Date(time) - now();
  return ahead > 0 ? `in ${roughly(ahead)}` : `${roughly(-ahead)} ago`;
}

/** In the reader's zone, as 2030-01-31 12:00:00 UTC+1. If `precise`, to the millisecond. */
export function local(time, precise = false) {
  const date = new Date(time);
  const ahead = -Math.round(date.getTimezoneOffset());
  const shifted = new Date(+date + ahead * 60_000).toISOString().replace("T", " ");
  const [hours, minutes] = [Math.floor(Math.abs(ahead) / 60), Math.abs(ahead) % 60];
  const offset = `${ahead < 0 ? "-" : "+"}${hours}${minutes ? `:${minutes}` : ""}`;
  return `${shifted.slice(0, precise ? -1 : -5)} UTC${ahead ? offset : ""}`;
}

/** As `local`, without the date. */
export const clock = (time, precise) => local(time, precise).replace(/^\S+ /, "");
