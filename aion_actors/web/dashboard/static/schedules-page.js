// The schedules, and the buttons that change them.

import { changed, href, parameter } from "./address.js";
import { get, post } from "./api.js";
import { ask, toast } from "./dialog.js";
import { h, patch } from "./dom.js";
import { interval, local, plural } from "./format.js";
import { Poll } from "./live.js";
import { badge, empty, linkButton, moment, runLink, showErrorIn, table } from "./parts.js";

const PAGE_ROWS = 100;
const NOT_STARTED = {
  buffered: "Queued. It starts once the last run has ended.",
  skipped: "Skipped. The last run is still open, and the overlap policy has no room for this one.",
};
const ACTIONS = {
  Pause: ["No tick starts a run until it is resumed. Runs under way go on.", () => "Paused."],
  Resume: ["Its ticks start runs again.", () => "Resumed."],
  Trigger: [
    "This acts as a tick does, now, and its overlap policy applies.",
    ({ id, outcome }) => (id ? ["Started ", runLink(id)] : NOT_STARTED[outcome]),
  ],
};

export function schedulesPage() {
  const card = h("section.card.schedules", h("p.loading", "Loading…"));
  const poll = new Poll(() => get("api/dashboard/schedules"), draw, showErrorIn(card));

  function draw(all) {
    const name = parameter("name");
    const found = all.filter((each) => name === null || each.name === name);
    const skip = Math.max(Number.parseInt(parameter("skip")) || 0, 0);
    const pager = h(
      "div.pager",
      name !== null && linkButton("All schedules", href("schedules")),
      found.length > PAGE_ROWS && [
        linkButton("Previous", skip > 0 && changed({ skip: Math.max(skip - PAGE_ROWS, 0) })),
        linkButton("Next", skip + PAGE_ROWS < found.length && changed({ skip: skip + PAGE_ROWS })),
      ],
    );
    const headings = [
      "Name",
      "Workflow",
      "When",
      "Next tick",
      "Last run",
      h("span.unseen", "Actions"),
    ];
    patch(
      card,
      h("header", h("h1", "Schedules"), h("span.muted", plural(found.length, "schedule")), pager),
      found.length
        ? table(headings, found.slice(skip, skip + PAGE_ROWS).map(row))
        : empty(
            name === null ? "No schedules" : "No schedule has this name",
            "Add one to aion.toml, or with ",
            h("code", "aion schedule create"),
            ".",
          ),
    );
  }

  function button(verb, { name }) {
    const [text, outcome] = ACTIONS[verb];
    async function submit() {
      toast(outcome(await post(`api/schedules/-/${verb.toLowerCase()}`, { name })));
      poll.refresh();
    }
    const onclick = () => ask({ title: `${verb} ${name}`, text, verb: `${verb} schedule`, submit });
    return h("button", { onclick }, verb);
  }

  function row(schedule) {
    const { name, workflow, cron, next_at, last_id, last_status } = schedule;
    const when = cron
      ? [h("code", cron), ` ${schedule.timezone ?? "UTC"}`]
      : `every ${interval(schedule.every_seconds * 1000)}`;
    const next = next_at ? [moment(next_at), h("div.muted", local(next_at))] : "never";
    const last = last_status
      ? [runLink(last_id), h("div", badge(last_status))]
      : h("span.muted", last_id ?? "none yet");
    return h(
      "tr",
      { key: name },
      h("td", h("strong", name)),
      h("td", h("a", { href: href("runs", { type: workflow }) }, workflow)),
      h("td", when, h("div.muted", `overlap: ${schedule.overlap}, catch up: ${schedule.catch_up}`)),
      h("td", schedule.paused ? badge("paused") : next),
      h("td", last, schedule.buffered_id && h("div.muted", "One more is queued behind it")),
      h(
        "td",
        h(
          "div.actions",
          button(schedule.paused ? "Resume" : "Pause", schedule),
          button("Trigger", schedule),
        ),
      ),
    );
  }

  return { title: "Schedules", content: card, polls: [poll] };
}
