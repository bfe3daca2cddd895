// The queues, and the buttons that pause and resume them.

import { href, parameter } from "./address.js";
import { get, post } from "./api.js";
import { ask, toast } from "./dialog.js";
import { h, patch } from "./dom.js";
import { count, plural, roughly } from "./format.js";
import { Poll } from "./live.js";
import { badge, empty, linkButton, showErrorIn, table } from "./parts.js";

const MAX_WORKERS = 5;
const HEADINGS = ["Name", "Waiting", "Oldest wait", "Running", "Limits", "Group limits", "Workers"];
const ACTIONS = {
  Pause: ["It admits nothing until it is resumed. Whatever has a place goes on.", "Paused."],
  Resume: ["It admits work again, as far as its limits allow.", "Resumed."],
};

export function queuesPage() {
  const card = h("section.card.queues", h("p.loading", "Loading…"));
  const poll = new Poll(() => get("api/queues"), draw, showErrorIn(card));

  function draw(all) {
    const name = parameter("name");
    const found = all.filter((each) => name === null || each.name === name);
    const pager = h(
      "div.pager",
      name !== null && linkButton("All queues", href("queues")),
      linkButton("Queued runs", href("runs", { status: "queued" })),
    );
    patch(
      card,
      h("header", h("h1", "Queues"), h("span.muted", plural(found.length, "queue")), pager),
      found.length
        ? table([...HEADINGS, h("span.unseen", "Actions")], found.map(row))
        : empty(
            name === null ? "No queues" : "No queue has this name",
            "Declare one in aion.toml, or with ",
            h("code", "Engine(queues=...)"),
            ".",
          ),
    );
  }

  function button(verb, name) {
    const [text, done] = ACTIONS[verb];
    async function submit() {
      await post(`api/queues/-/${verb.toLowerCase()}`, { name });
      toast(done);
      poll.refresh();
    }
    const onclick = () => ask({ title: `${verb} ${name}`, text, verb: `${verb} queue`, submit });
    return h("button", { onclick }, verb);
  }

  function row(queue) {
    const { name, paused, oldest_wait_seconds: oldest } = queue;
    return h(
      "tr",
      { key: name },
      h("td", h("strong", name), " ", paused && badge("paused")),
      h("td", count(queue.depth)),
      h("td", oldest !== null && roughly(oldest * 1000)),
      h("td", count(queue.running)),
      limitsCell(queue.concurrency, queue.rate),
      limitsCell(queue.group_concurrency, queue.group_rate),
      workersCell(queue),
      h("td", h("div.actions", button(paused ? "Resume" : "Pause", name))),
    );
  }

  return { title: "Queues", content: card, polls: [poll] };
}

function workersCell({ workers, unserved }) {
  if (workers === null) return h("td.muted", "the engine");
  const line = ({ name, activities, concurrency }) =>
    h("div", { key: name, title: activities.join(", ") }, `${name}, ${count(concurrency)} at once`);
  return h(
    "td",
    workers.slice(0, MAX_WORKERS).map(line),
    workers.length > MAX_WORKERS && h("div.muted", `and ${count(workers.length - MAX_WORKERS)} more`),
    unserved.length > 0
      ? h("div.bad", `No worker has ${unserved.join(" or ")}`)
      : !workers.length && h("span.muted", "none"),
  );
}

function limitsCell(concurrency, rate) {
  const limits = [concurrency && `${count(concurrency)} at once`, rate].filter(Boolean);
  return h("td", limits.join(", ") || h("span.muted", "none"));
}
