// One run: why it is where it is, its streams, its timeline, its values and its events.

import { href, parameter } from "./address.js";
import { get } from "./api.js";
import { diagnosis } from "./diagnosis.js";
import { h, patch } from "./dom.js";
import { durableTable } from "./durable-trees.js";
import { eventList } from "./event-list.js";
import { count, local, plural } from "./format.js";
import { entries, show } from "./json.js";
import { Poll, costEstimate } from "./live.js";
import { machineChart } from "./machine.js";
import { attributeChips, badge, empty, moment, queueLink, runLink } from "./parts.js";
import { code, showErrorIn, value } from "./parts.js";
import { OPEN, actionButtons } from "./run-actions.js";
import { streamView } from "./stream-view.js";
import { timeline } from "./timeline.js";

const VALUE_BYTES = 16_384;
// Describing reads the whole history and wakes the run. With no new event, only a heartbeat or the
// engine's presence can have changed, so that much may be this old.
const DESCRIPTION_MILLISECONDS = 10_000;
const REST_FACTOR = 50;

export function runPage(reopen) {
  const id = parameter("id") ?? "";
  const runId = parameter("run_id");
  const head = h("header.run-head", h("h1.id", id));
  const why = h("div.why", h("p.loading", "Loading…"));
  const chart = h("section.card.timeline");
  const machine = h("section.card.machine");
  const tree = h("section.card.tree");
  const folded = new Set();
  const values = h("aside");
  const events = eventList(id, runId);
  const streams = streamView(id);
  const columns = h("div.columns", events.element, values);
  const body = h("div", machine, tree, streams.element, chart, columns);
  let drawn = null;
  let described = null;
  let startedAt = null;
  const cost = costEstimate();

  const version = () => drawn && `${drawn.run_id} ${drawn.last_seq}`;

  async function describe() {
    const [asked, began] = [version(), performance.now()];
    if (described?.version === asked && began < described.until) return described;
    const run = await get("api/runs/-", { id, max_value_bytes: VALUE_BYTES });
    // A run has no event for a child that stalls, a change in a queue, or a request
    // that waits.
    const isHeld = run.waiting_for.some((each) => each.reason) || run.pending_requests > 0;
    const hasOpenChild = OPEN.some((status) => run.children?.counts[status]);
    const least = run.tree || hasOpenChild || isHeld ? 0 : DESCRIPTION_MILLISECONDS;
    const lasts = Math.max(least, cost(performance.now() - began) * REST_FACTOR);
    const matches =
      drawn?.run_id === run.run_id && drawn.last_seq - drawn.first_seq < run.event_count;
    // An engine that starts changes the description without adding an event.
    const until = run.engine_running && run.version > 0 && !run.tree?.problem ? began + lasts : began;
    return { run, version: matches ? version() : asked, until };
  }

  /** The run has been deleted, and its id may be another's: nothing that was kept still holds. */
  function startAfresh() {
    history.replaceState(history.state, "", href("run", { id, run_id: runId }));
    reopen();
  }

  function showRun(answer) {
    const { run } = answer;
    if ((startedAt ??= run.started_at) !== run.started_at) return startAfresh();
    described = answer;
    const isEarlier = runId !== null && runId !== run.run_id;
    body.hidden = false;
    streams.element.hidden = isEarlier;
    patch(head, heading(run, isEarlier));
    patch(why, isEarlier ? earlierNotice(id, runId) : diagnosis(run));
    patch(values, !isEarlier && valueCards(run, drawn, events), earlierRuns(run));
    const redraw = () => showRun(described ?? answer);
    patch(tree, !isEarlier && run.tree && durableTable([run.tree], folded, redraw));
  }

  function showChart(answer) {
    const isFirst = drawn === null;
    if (!isFirst && drawn.key !== answer.key) return startAfresh();
    drawn = answer;
    if (described && isFirst) showRun(described);
    patch(machine, drawn.machine && machineChart(drawn.machine, drawn.ended));
    patch(chart, timeline(withWaits(drawn, described?.run), events.reveal));
    events.follow(drawn);
  }

  function failed(error) {
    described = null;
    if (error.type !== "WorkflowNotFound") return showErrorIn(why)(error);
    if (startedAt !== null) return startAfresh();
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
      !isEarlier && h("div.actions", actionButtons(run, drawn, changedRun)),
      h(
        "dl.facts",
        fact("Workflow", h("a", { href: ofType }, run.workflow_type), chosenVersion),
        fact("Started", moment(run.started_at, local(run.started_at))),
        run.earlier_runs.length > 0 &&
          drawn &&
          fact("This run began", moment(drawn.began / 1000)),
        !isEarlier && fact("Last event", moment(run.updated_at)),
        run.parent_id !== null && fact("Parent", runLink(run.parent_id)),
        run.forked_from !== null && fact("Fork of", runLink(run.forked_from.id)),
        run.schedule !== null &&
          fact(
            "Schedule",
            h("a", { href: href("schedules", { name: run.schedule }) }, run.schedule),
          ),
        run.queue !== null && fact("Queue", queueLink(run.queue)),
        run.group !== null && fact("Group", run.group),
        run.priority !== 0 && fact("Priority", run.priority),
        fact("Run", h("span.id", runId ?? run.run_id)),
      ),
    ];
  }

  const chartPoll = new Poll(loadChart, showChart, showErrorIn(chart));
  const polls = [chartPoll, runPoll, events.poll, streams.poll];
  return { title: id, content: h("div.run", head, why, body), polls };
}

/** History counts an attempt as begun while it waits for a place. Only the description knows. */
function withWaits(chart, run) {
  const waits = run?.run_id === chart.run_id ? run.waiting_for : [];
  const held = new Set(waits.filter((each) => each.reason).map((each) => each.seq));
  const queued = ([state, at]) => [state === "running" ? "queued" : state, at];
  const steps = chart.steps.map((step) =>
    step.end === null && held.has(step.seq) ? { ...step, phases: step.phases.map(queued) } : step,
  );
  return { ...chart, steps };
}

function earlierNotice(id, runId) {
  return h(
    "section.card.diagnosis.paused",
    h("h2", "This is an earlier run of the id"),
    h(
      "p",
      h("span.id", runId),
      " was retried, restarted by a supervisor, or continued as new. ",
      runLink(id, "See the current run"),
    ),
  );
}

const card = (title, ...content) => h("section.card", { key: title }, h("h2", title), content);

function valueCards(run, drawn, events) {
  const inEvent = (seq) =>
    drawn && h("button.link", { onclick: () => events.reveal(seq) }, "See its event");
  return [
    run.snapshot !== null &&
      card(
        `${run.machine ? "Data" : "State"} at the last snapshot`,
        value(run.snapshot, inEvent(drawn?.first_seq)),
      ),
    card("Input", value(run.args, inEvent(drawn?.first_seq))),
    run.status === "completed" && card("Result", value(run.result, inEvent(drawn?.last_seq))),
    entries(run.attributes).length > 0 &&
      card("Attributes", h("div.chips", attributeChips(run))),
    entries(run.headers).length > 0 && card("Headers", code(show(run.headers))),
  ];
}

function earlierRuns({ id, earlier_runs, more_earlier_runs }) {
  if (!earlier_runs.length) return null;
  const item = ({ run_id, event_count, ended_at, ending }) =>
    h(
      "li",
      { key: run_id },
      h("a.id", { href: href("run", { id, run_id }) }, run_id),
      h(
        "div.muted",
        `${plural(event_count, "event")}, `,
        ending ? badge(ending) : "ended",
        " ",
        moment(ended_at),
      ),
    );
  return card(
    "Earlier runs",
    h("ul.earlier", earlier_runs.map(item)),
    more_earlier_runs > 0 && h("p.muted", `And ${count(more_earlier_runs)} more.`),
  );
}
