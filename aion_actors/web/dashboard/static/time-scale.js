// Where on the chart a time goes. Times are in microseconds, and places from 0 to 100.

import { duration, roughly } from "./format.js";

const MAX_FOLDS = 3;
const FOLD_WIDTH = 14;
const SHORTEST_FOLD = 2_000_000;
const WORTH_ROOM = 1_000_000;
const TICK_SECONDS = [
  1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200,
];

/**
 * A day's wait would squeeze all else into a pixel, so the longest gaps in `times` are folded.
 * `shortest` is the length of the shortest step that has any.
 */
export function timeScale(start, end, times, origin, shortest = Infinity) {
  const folds = quietGaps([start, ...times.filter((at) => at > start && at < end), end], shortest);
  const unfolded = end - start - folds.reduce((sum, each) => sum + each.length, 0);
  const rate = (100 - folds.length * FOLD_WIDTH) / unfolded;

  function place(time) {
    const at = Math.min(Math.max(time, start), end);
    return folds.reduce(
      (sum, { from, length }) => {
        const inside = Math.min(Math.max(at - from, 0), length);
        return sum + inside * (FOLD_WIDTH / length - rate);
      },
      (at - start) * rate,
    );
  }

  const ticks = [];
  const step = tickStep(14 / rate);
  const stretches = [start, ...folds.flatMap(({ from, length }) => [from, from + length]), end];
  for (let each = 0; each < stretches.length; each += 2) {
    const [from, to] = stretches.slice(each);
    // After a fold, round offsets from the origin would all read alike.
    const base = each ? from : origin;
    for (let at = base + Math.ceil((from - base) / step) * step; at <= to; at += step) {
      if (place(to) - place(at) < 6) break;
      if (!each) ticks.push({ at: place(at), text: offset(at - base, step) });
      else if (at > base) ticks.push({ at: place(at), text: `+${offset(at - base, step)}` });
    }
  }
  return {
    place,
    ticks,
    folds: folds.map(({ from, length }) => ({
      at: place(from),
      width: FOLD_WIDTH,
      text: roughly(length / 1000),
    })),
  };
}

function offset(microseconds, step) {
  if (!microseconds) return "0";
  // `duration` rounds, which would give close ticks the same label.
  if (microseconds < 1e6) return `${microseconds / 1000} ms`;
  if (step < 1e6 || step < microseconds / 20) return `${microseconds / 1e6} s`;
  return duration(microseconds / 1000);
}

function quietGaps(times, shortest) {
  times.sort((one, other) => one - other);
  const gaps = times.slice(1).map((to, each) => ({ from: times[each], length: to - times[each] }));
  gaps.sort((one, other) => other.length - one.length);
  for (let folded = Math.min(MAX_FOLDS, gaps.length - 1); folded > 0; folded--) {
    const rest = gaps.slice(folded).reduce((sum, each) => sum + each.length, 0);
    // The instants around a lone wait hold nothing to make room for.
    const isWorthRoom = rest >= Math.min(shortest, WORTH_ROOM);
    if (isWorthRoom && gaps[folded - 1].length > Math.max(2 * rest, SHORTEST_FOLD)) {
      return gaps.slice(0, folded).sort((one, other) => one.from - other.from);
    }
  }
  return [];
}

function tickStep(least) {
  const round = TICK_SECONDS.find((seconds) => seconds * 1e6 >= least);
  if (least > 1e6 && round) return round * 1e6;
  const unit = round ? 1 : 86_400e6;
  const power = unit * 10 ** Math.max(Math.floor(Math.log10(least / unit)), 0);
  return [1, 2, 5, 10].map((each) => each * power).find((each) => each >= least);
}
