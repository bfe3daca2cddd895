// Shows the page that the address names.

import { current, href } from "./address.js";
import { dismissDialogs } from "./dialog.js";
import { h, printable } from "./dom.js";
import { watchHealth } from "./health.js";
import { afterEachPoll } from "./live.js";
import { nodesPage } from "./nodes-page.js";
import { empty } from "./parts.js";
import { enterPlace, leavePlace, restorePlace } from "./places.js";
import { queuesPage } from "./queues-page.js";
import { runPage } from "./run-page.js";
import { runsPage } from "./runs-page.js";
import { schedulesPage } from "./schedules-page.js";
import { treePage } from "./tree-page.js";

// Each gives its `title`, its `content`, its `polls`, and perhaps `moved` for a new address.
// It is given a function that starts it afresh.
const PAGES = new Map([
  ["runs", runsPage],
  ["run", runPage],
  ["tree", treePage],
  ["queues", queuesPage],
  ["schedules", schedulesPage],
  ["nodes", nodesPage],
]);
const main = document.querySelector("main");
const search = document.getElementById("go");
let shown = null;

function missingPage() {
  const content = empty("There is no such page", h("a", { href: href("runs") }, "See the runs"));
  return { title: "Not found", content, polls: [] };
}

function route() {
  const { page, query } = current();
  const identity = JSON.stringify([page, query.get("id"), query.get("run_id")]);
  if (shown) leavePlace();
  enterPlace();
  if (shown?.identity !== identity) return open(page, identity);
  dismissDialogs();
  shown.moved?.();
  for (const poll of shown.polls) poll.refresh();
  markProgress();
}

/** Until every part has an answer for the address, what is there is dimmed. */
function markProgress() {
  const isBusy = shown.polls.some((poll) => poll.shownFor !== location.hash);
  main.setAttribute("aria-busy", isBusy);
  if (!isBusy) restorePlace();
}

function open(page, identity) {
  dismissDialogs();
  for (const poll of shown?.polls ?? []) poll.stop();
  if (shown) main.focus();
  shown = { ...(PAGES.get(page) ?? missingPage)(() => open(page, identity)), identity };
  main.replaceChildren(shown.content);
  scrollTo(0, 0);
  document.title = `${printable(shown.title)} · aion`;
  for (const link of document.querySelectorAll(".top nav a")) {
    const here = link.hash === href(page === "run" ? "runs" : page);
    link.setAttribute("aria-current", here ? "page" : "false");
  }
  markProgress();
}

document.getElementById("skip").onclick = () => main.focus();
search.onsubmit = (event) => {
  event.preventDefault();
  location.hash = href("run", { id: new FormData(search).get("id") });
  search.reset();
};
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey) return;
  if (event.target.closest("input, textarea, select, dialog")) return;
  event.preventDefault();
  search.querySelector("input").focus();
});
addEventListener("hashchange", route);
afterEachPoll(markProgress);
watchHealth();
route();
