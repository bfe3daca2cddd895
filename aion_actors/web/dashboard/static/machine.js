// A state machine's states and the transitions that it has taken.
//
// The states stand in one column, in the order in which they were first entered, so the picture
// holds still as it grows. Arrows to later states pass on the right, and to earlier ones on the
// left. Each state's ways out are spelled out beside it, where no label can cover another.

import { h } from "./dom.js";
import { count, now, plural, roughly } from "./format.js";
import { moment } from "./parts.js";

const MAX_STATES = 60;
const MAX_EXITS = 6;
// In pixels.
const NODE_WIDTH = 190;
const NODE_HEIGHT = 28;
const LINE_HEIGHT = 20;
const GAP = 12;
const HEAD = 7;

export function machineChart({ state, since, states, transitions }, ended) {
  const entered = new Set([state, ...transitions.flatMap((each) => [each.source, each.target])]);
  const drawn = states.filter(
    (name, place) => entered.has(name) && (place < MAX_STATES || name === state),
  );
  const others = states.filter((name) => !entered.has(name));
  const total = transitions.reduce((sum, each) => sum + each.count, 0);
  return [
    h(
      "header",
      h("h2", "States"),
      h(
        "span",
        ended ? "Ended in " : "Now in ",
        h("strong", h("bdi", state)),
        !ended && since && [" for ", moment(since, roughly(now() - new Date(since)))],
      ),
      h("span.muted", plural(total, "transition")),
    ),
    h("div.scroll", diagram(drawn, state, transitions)),
    entered.size > drawn.length &&
      h("p.muted", `And ${plural(entered.size - drawn.length, "more state")}, not drawn.`),
    others.length > 0 &&
      h(
        "div.chips",
        h("span.muted", "Not entered:"),
        others.slice(0, MAX_STATES).map((name) => h("span.chip", { title: name }, name)),
        others.length > MAX_STATES && h("span.muted", `+${count(others.length - MAX_STATES)}`),
      ),
  ];
}

function diagram(names, present, transitions) {
  const rows = new Map(names.map((name, place) => [name, { name, place, exits: [] }]));
  for (const each of transitions) rows.get(each.source)?.exits.push(each);
  let height = 0;
  for (const row of rows.values()) {
    const lines = Math.min(Math.max(row.exits.length, 1), MAX_EXITS + 1);
    Object.assign(row, { top: height, height: NODE_HEIGHT + (lines - 1) * LINE_HEIGHT + GAP });
    height += row.height;
  }
  const arrows = [...rows.values()].flatMap((from) =>
    [...new Set(from.exits.map((each) => rows.get(each.target)))]
      .filter(Boolean)
      .map((to) => ({ from, to, reach: 14 + 18 * Math.sqrt(Math.abs(to.place - from.place)) })),
  );
  const room = (goesOn) =>
    Math.max(0, ...arrows.filter((a) => a.to.place > a.from.place === goesOn).map((a) => a.reach));
  const [left, right] = [room(false), room(true) + GAP];
  const item = ({ name, exits, height }) =>
    h(
      "li",
      { key: name, style: `height:${height}px` },
      h(
        "span.node",
        {
          title: name,
          "aria-current": name === present && "true",
          style: `width:${NODE_WIDTH}px;margin:0 ${right}px 0 ${left}px`,
        },
        name,
      ),
      exitList(exits),
    );
  return h(
    "div.diagram",
    h(
      "svg",
      { width: 1, height, "aria-hidden": "true" },
      arrows.map((each) => arrow(each, left)),
    ),
    h("ul", [...rows.values()].map(item)),
  );
}

const cause = ({ signal }) => signal ?? "state timeout";

function arrow({ from, to, reach }, left) {
  const side = to.place > from.place ? 1 : -1;
  const x = side > 0 ? left + NODE_WIDTH : left;
  // It leaves a state nearer to where it goes, so that it does not meet the arrows that come in.
  const [start, end] = [from.top + NODE_HEIGHT / 2 + 6 * side, to.top + NODE_HEIGHT / 2 - 6 * side];
  const [bend, back] = [x + side * reach * 1.25, x + side * HEAD];
  const taken = from.exits.filter((each) => each.target === to.name);
  const causes = taken.map((each) => `${cause(each)} ×${count(each.count)}`).join(", ");
  return h(
    taken.some((each) => each.is_latest) ? "g.arrow.latest" : "g.arrow",
    { key: `${from.place} ${to.place}` },
    h("title", `${from.name} → ${to.name}: ${causes}`),
    h("path", { d: `M${x} ${start}C${bend} ${start} ${bend} ${end} ${back} ${end}` }),
    h("path.head", { d: `M${x} ${end}L${back} ${end - HEAD / 2}v${HEAD}z` }),
  );
}

/** Of too many, it keeps the latest and the most frequent. */
function exitList(exits) {
  const ranked = [...exits].sort((a, b) => b.is_latest - a.is_latest || b.count - a.count);
  const kept = new Set(ranked.slice(0, MAX_EXITS));
  const item = (each) =>
    h(
      each.is_latest ? "li.exit.latest" : "li.exit",
      { title: `${cause(each)} → ${each.target}` },
      h("span.muted", `${count(each.count)}×`),
      h(each.signal === null ? "em" : "code", cause(each)),
      h("span", "→"),
      h("strong", each.target),
    );
  return h(
    "ul.exits",
    exits.filter((each) => kept.has(each)).map(item),
    exits.length > kept.size && h("li.muted", `and ${count(exits.length - kept.size)} more`),
  );
}
