// One run: why it is where it is, its timeline, its values and its events.

import { href, parameter } from "./address.js";
import { get } from "./api.js";
import { diagnosis } from "./diagnosis.js";
import { h, patch } from "./dom.js";
import { eventList } from "./event-list.js";
import { local, plural } from "./format.js";
import { entries } from "./json.js";
import { Poll } from "./live.js";
import { attributeChips, badge, empty, moment, runLink, showErrorIn, value } from "./parts.js";
import { actionButtons } from "./run-actions.js";
import { timeline } from "./timeline.js";

const VALUE_BYTES = 16_384;
// Describing reads the whole history and wakes the run. With no new event, only a heartbeat or the
// engine's presence can have changed, so that much may be this old.
const DESCRIPTION_MILLISECONDS = 10_000;
const REST_FACTOR = 50;

export function runPage() {
  const id = parameter("id") ?? "";
  const runId = parameter("run_id");
  const head = h("header.run-head", h("h1.id", id));
  const why = h("div.why", h("p.loading", "Loading…"));
  const chart = h("section.card.timeline");
  const values = h("aside");
  const events = eventList(id, runId);
  const body = h("div", chart, h("div.columns", events.element, values));
  let drawn = null;
  let described = null;

  const version = () => drawn && `${drawn.run_id} ${drawn.last_seq}`;

  async function describe() {
    const [asked, began] = [version(), performance.now()];
    if (described?.version === asked && began < described.until) return described;
    const run = await get("api/runs/-", { id, max_value_bytes: VALUE_BYTES });
    const lasts = Math.max(DESCRIPTION_MILLISECONDS, (performance.now() - began) * REST_FACTOR);
    const matches =
      drawn?.run_id === run.run_id && drawn.last_seq - drawn.first_seq < run.event_count;
    // An engine that starts changes the description without adding an event.
    const until = run.engine_running && run.version > 0 ? began + lasts : began;
    return { run, version: matches ? version() : asked, until };
  }

  function showRun(answer) {
    described = answer;
    const { run } = answer;
    const isEarlier = runId !== null && runId !== run.run_id;
    body.hidden = false;
    patch(head, heading(run, isEarlier));
    patch(why, isEarlier ? earlierNotice(id, runId) : diagnosis(run));
    patch(values, !isEarlier && valueCards(run, drawn, events), earlierRuns(id, drawn));
  }

  function showChart(answer) {
    const wasEntity = drawn?.is_entity ?? false;
    drawn = answer;
    if (described && drawn.is_entity !== wasEntity) showRun(described);
    patch(chart, timeline(drawn, events.reveal));
    events.follow(drawn);
  }

  function failed(error) {
    described = null;
    if (error.type !== "WorkflowNotFound") return showErrorIn(why)(error);
    body.hidden = true;
    patch(head, h("h1.id", id));
    const text = "Ids are matched exactly. It may also have been deleted, or removed by retention.";
    patch(why, h("section.card", empty("No run has this id", text)));
  }

  const loadChart = () =>
    get("api/dashboard/timeline", {
      id,
      run_id: runId,
      start: parameter("start"),
      end: parameter("end"),
    });
  const runPoll = new Poll(describe, showRun, failed);

  function heading(run, isEarlier) {
    const fact = (name, ...content) => h("div", { key: name }, h("dt", name), h("dd", content));
    const ofType = href("runs", { type: run.workflow_type });
    // It is 0 until an engine takes the run up and chooses.
    const chosenVersion = run.version > 0 && ` v${run.version}`;
    const changedRun = () => {
      described = null;
      for (const poll of polls) poll.refresh();
    };
    return [
      h("h1.id", id),
      !isEarlier && badge(run.status),
      !isEarlier && h("div.actions", actionButtons(run, drawn?.is_entity, changedRun)),
      h(
        "dl.facts",
        fact("Workflow", h("a", { href: ofType }, run.workflow_type), chosenVersion),
        fact("Started", moment(run.started_at, local(run.started_at).slice(0, 19))),
        fact("Last event", moment(run.updated_at)),
        run.parent_id !== null && fact("Parent", runLink(run.parent_id)),
        run.schedule !== null &&
          fact(
            "Schedule",
            h("a", { href: href("schedules", { name: run.schedule }) }, run.schedule),
          ),
        fact("Run", h("span.id", runId ?? run.run_id)),
      ),
    ];
  }

  const polls = [new Poll(loadChart, showChart, showErrorIn(chart)), runPoll, events.poll];
  return { title: id, content: h("div.run", head, why, body), polls };
}

function earlierNotice(id, runId) {
  return h(
    "section.card.diagnosis.paused",
    h("h2", "This is an earlier run of the id"),
    h(
      "p",
      h("span.id", runId),
      " was retried or continued as new. ",
      runLink(id, "See the current run"),
    ),
  );
}

const card = (title, ...content) => h("section.card", { key: title }, h("h2", title), content);

function valueCards(run, drawn, events) {
  const inEvent = (seq) =>
    drawn && h("button.link", { onclick: () => events.reveal(seq) }, "See its event");
  return [
    card("Input", value(run.args, inEvent(drawn?.first_seq))),
    run.status === "completed" && card("Result", value(run.result, inEvent(drawn?.last_seq))),
    entries(run.attributes).length > 0 &&
      card("Attributes", h("div.chips", attributeChips(run.attributes))),
  ];
}

function earlierRuns(id, drawn) {
  if (!drawn?.earlier_runs.length) return null;
  const item = ({ run_id, event_count, ended }) =>
    h(
      "li",
      { key: run_id },
      h("a.id", { href: href("run", { id, run_id }) }, run_id),
      h("div.muted", `${plural(event_count, "event")}, ended `, moment(ended / 1000)),
    );
  return card("Earlier runs", h("ul.earlier", drawn.earlier_runs.map(item)));
}
