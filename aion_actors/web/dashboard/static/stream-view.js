// The end of one of a run's streams, as it is written. It polls, because a browser gives a host six
// connections for all its tabs, and each event stream would keep one.

import { changed, parameter } from "./address.js";
import { get } from "./api.js";
import { h, patch, printable } from "./dom.js";
import { count, plural } from "./format.js";
import { entries } from "./json.js";
import { Poll } from "./live.js";
import { showErrorIn } from "./parts.js";

const MOST_ITEMS = 5000;
const MOST_CHARACTERS = 256 * 1024;

export function streamView(id) {
  const head = h("header");
  const text = h("pre", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Stream" });
  const notes = h("div");
  const card = h("section.card.streams", { hidden: true }, head, text, notes);
  let shown = null;
  let items = [];
  let isCut = false;
  let takenBack = 0;

  function load() {
    const name = parameter("stream") ?? shown?.name;
    const after = shown && shown.name === name ? shown.last : 0;
    return get("api/dashboard/stream", { id, name, after });
  }

  function forget() {
    text.replaceChildren();
    [shown, items, isCut, takenBack] = [null, [], false, 0];
  }

  function remove(isGone) {
    const kept = [];
    for (const item of items) isGone(item) ? item.node.remove() : kept.push(item);
    items = kept;
  }

  function add({ offset, text: value, is_json, discard }) {
    if (discard) {
      for (const [first, last] of discard) takenBack += last - first + 1;
      remove((item) => discard.some(([first, last]) => first <= item.offset && item.offset <= last));
    } else {
      const node = is_json ? h("div", value) : new Text(printable(value));
      items.push({ offset, node, size: value.length });
      text.append(node);
    }
  }

  function dropOldest() {
    let size = items.reduce((sum, item) => sum + item.size, 0);
    let dropped = 0;
    while (items.length - dropped > (size > MOST_CHARACTERS ? 1 : MOST_ITEMS)) {
      size -= items[dropped++].size;
    }
    for (const item of items.splice(0, dropped)) item.node.remove();
    isCut ||= dropped > 0;
  }

  function draw(answer) {
    if (shown && shown.key !== answer.key) {
      // The id has been deleted and used again, so the offset that was sent means nothing.
      forget();
      card.hidden = true;
      return poll.refresh();
    }
    if (shown?.name !== answer.name) forget();
    // Among the entries that were passed over, there may be a reset of what is shown.
    if ((answer.entries[0]?.offset ?? answer.last + 1) > (shown?.last ?? 0) + 1) {
      forget();
      isCut = true;
    }
    shown = { key: answer.key, name: answer.name, last: answer.last };
    card.hidden = answer.name === null;
    const isAtEnd = text.scrollHeight - text.scrollTop - text.clientHeight < 8;
    answer.entries.forEach(add);
    dropOldest();
    patch(head, h("h2", "Streams"), choices(answer));
    const said = [
      isCut && `Earlier items are not shown.`,
      takenBack > 0 && `${plural(takenBack, "item")} taken back, because the writer ran again.`,
      answer.last === 0 && "Nothing has been written to this stream.",
    ].filter(Boolean);
    patch(notes, said.length > 0 && h("p.muted", said.join(" ")));
    if (isAtEnd) text.scrollTop = text.scrollHeight;
  }

  function failed(error) {
    forget();
    card.hidden = error.type === "WorkflowNotFound";
    showErrorIn(notes)(error);
  }

  const poll = new Poll(load, draw, failed, (answer) => answer.entries.length > 0);
  return { element: h("div", card), poll };
}

function choices({ streams, has_more_streams, name: chosen }) {
  const choice = ([name, last]) =>
    h(
      "a.chip",
      { key: name, href: changed({ stream: name }), title: name, "aria-current": `${name === chosen}` },
      name,
      h("span", count(last)),
    );
  return h("div.chips", entries(streams).map(choice), has_more_streams && h("span.muted", "and more"));
}
