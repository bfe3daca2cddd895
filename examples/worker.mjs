// A worker for the queue "text", in Node.js 18 or later with no packages:
//     AION_TOKEN=... node worker.mjs http://127.0.0.1:8642
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

const queues = ["text"];
const activities = {
  async count_words({ write, signal, headers }, text) {
    const words = text.split(/\s+/).filter(Boolean);
    for (const word of words) {
      await sleep(1, null, { signal }); // Stands for slow work, which stops if it is cancelled.
      write("words", word);
    }
    return { words: words.length, request_id: headers.request_id };
  },
};

// Asks again while the engine is away, and throws if it refuses.
async function post(route, body) {
  const headers = { "Content-Type": "application/json" };
  if (process.env.AION_TOKEN) headers.Authorization = `Bearer ${process.env.AION_TOKEN}`;
  const request = { method: "POST", headers, body: JSON.stringify(body), redirect: "manual" };
  const url = new URL(`${process.argv[2].replace(/\/+$/, "")}/api/work/${route}`);
  for (let said; ; await sleep(500)) {
    const [status, text] = await fetch(url, { ...request, signal: AbortSignal.timeout(20_000) })
      .then(async (response) => [response.status, await response.text()])
      .catch((error) => [503, error.cause?.code ?? error.name]); // Its message may hold the token.
    if (status === 200) return JSON.parse(text);
    if (status < 500) throw new Error(`${status}: ${text}`);
    if (said !== text) console.error(`No answer, and will keep trying: ${status}: ${(said = text)}`);
  }
}

async function run({ activity, args, headers, workflow_id, ticket, lease, limits }) {
  const stop = new AbortController();
  const unheard = [];
  const write = (stream, value = null) => unheard.push({ stream, value });
  let ended;
  const body = activities[activity]({ write, signal: stop.signal, headers }, ...args).then(
    (result = null) => (ended = { result }),
    (error) => (ended = { error: { type: error.name, message: error.message } }),
  );
  for (let first_write = 0; ; ) {
    let report = { workflow_id, ticket, first_write, writes: [...unheard], outcome: ended };
    if (Buffer.byteLength(JSON.stringify({ queues, reports: [report] })) > limits.max_request_bytes) {
      report = { workflow_id, ticket, writes: [], outcome: { refused: "its report is too large" } };
    }
    const [wanted] = (await post("report", { queues, reports: [report] })).wanted;
    if (wanted === null) continue;
    if (!wanted || report.outcome) stop.abort();
    if (report.outcome) return body;
    first_write += unheard.splice(0, report.writes.length).length;
    await Promise.race([body, sleep(Math.min(500, lease * 250))]);
  }
}

const offer = { name: `node-${randomUUID()}`, queues, activities: Object.keys(activities) };
for (;;) {
  const { tasks } = await post("take", { ...offer, concurrency: 1, room: 1 });
  for (const task of tasks) await run(task);
}
