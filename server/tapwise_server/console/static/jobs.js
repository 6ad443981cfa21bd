// The pool's jobs, and one job as it runs.

import { call, download, path } from "./api.js";
import { Curves } from "./curves.js";
import { el, update } from "./dom.js";
import { capital, count, duration, figure, metricName, moment, plural, quoted, size } from "./format.js";
import { compareLink } from "./models.js";
import { scoreSections } from "./scores.js";
import { executables } from "./version.js";
import {
  badge,
  code,
  command,
  facts,
  firstSteps,
  jobLink,
  keyed,
  link,
  live,
  note,
  problem,
  prose,
  quiet,
  section,
  sentence,
  table,
  urlFlag,
  versionLink,
} from "./view.js";

const isActive = (job) => ["queued", "running"].includes(job.state);
const subject = ({ request }) => (request.version ? `${request.model}@${request.version}` : request.model);
const target = ({ request }) =>
  (request.target ?? request.device ?? "cpu") + (request.hosts > 1 ? `, ${request.hosts} hosts` : "");
const state = (job) => badge(job.worker_gone ? "worker gone" : job.state);
const bar = ({ step, total }) =>
  el(
    "span",
    { class: "progress" },
    el("progress", { value: step, max: total || 1, "aria-label": "Progress" }),
    `${count(step)} of ${count(total)}`,
  );

/** A reason, in which the jobs that it names are links. */
const reason = (text) =>
  sentence(text)?.map((part) =>
    part instanceof Node
      ? part
      : part.split(/\b([0-9a-f]{16})\b/).map((piece, at) => (at % 2 ? jobLink(piece) : piece)),
  );

const start = () =>
  firstSteps("No jobs yet", [
    [
      "Fine-tune a model. The file names the model, the dataset and the recipe.",
      `tapwise train job.yaml --follow${urlFlag()}`,
    ],
    ["Score two versions on a folder of pictures and labels.", `tapwise evaluate MODEL@1 MODEL@2 FOLDER${urlFlag()}`],
    ["Run a model on a whole folder.", `tapwise predict MODEL FOLDER -o results${urlFlag()}`],
  ]);

export async function jobs(signal, after) {
  const row = (job) =>
    keyed(job.id, [
      [el("b", {}, capital(job.kind)), ` ${subject(job)}`, el("div", {}, jobLink(job.id))],
      target(job),
      [state(job), el("div", { class: "quiet reason" }, reason(job.error ?? job.waiting))],
      bar(job.progress),
      moment(job.created_at),
    ]);
  const part = await live(
    signal,
    () => call("api/v1/jobs?limit=50" + (after ? path`&after=${after}` : "")),
    (page) => [
      page.items.length ? table(["Job", "Target", "State", "Progress", "Submitted"], page.items.map(row)) : start(),
      page.next !== null && el("p", {}, link(path`#/jobs/before/${page.next}`, "Older jobs")),
    ],
  );
  return ["Jobs", part.node];
}

export async function job(signal, id) {
  const url = path`api/v1/jobs/${id}`;
  const [curves, details] = [new Curves(signal), el("div")];
  const part = await live(
    signal,
    () => call(url),
    (found, part) => {
      const action = (name) => async () => void (await call(`${url}/${name}`, { method: "POST" }));
      if (found.kind === "train") curves.show(found);
      update(details, found.result && RESULTS[found.kind]?.(found, part));
      return [
        el(
          "div",
          { class: "card status" },
          el(
            "div",
            { class: "row" },
            state(found),
            bar(found.progress),
            found.state === "running" && !found.worker_gone && quiet(found.progress.stage),
          ),
          el(
            "div",
            { class: "actions" },
            isActive(found) && part.button("Cancel", action("cancel"), { class: "danger" }),
            ["failed", "cancelled"].includes(found.state) &&
              part.button("Resume", action("resume"), { class: "primary" }),
            found.result && actions(found, part),
          ),
          found.checkpoint_step !== null && el("p", { class: "quiet" }, atStake(found)),
        ),
        found.waiting && note(reason(found.waiting)),
        found.error && problem(found.error),
        figures(found),
      ];
    },
    1,
  );
  const request = el(
    "details",
    {},
    el("summary", {}, "Request"),
    el("pre", { class: "card" }, JSON.stringify(part.data.request, null, 2)),
  );
  return [`${capital(part.data.kind)} ${subject(part.data)}`, part.node, curves.node, details, request];
}

/** Which steps a cancel would lose, or has lost. */
function atStake({ state, worker_gone: isGone, checkpoint_step: saved, progress: { step } }) {
  const lost =
    step > saved && (step === saved + 1 ? `step ${count(step)}` : `steps ${count(saved + 1)} to ${count(step)}`);
  const from = saved
    ? `from the checkpoint at step ${count(saved)}`
    : "from the start, since there is no checkpoint yet";
  if (state === "running" && !isGone)
    return `Cancelling now loses ${lost || "no step"}. The job could be resumed ${from}.`;
  if (state === "queued" && !step) return null;
  return `${isActive({ state }) ? "It will go on" : "Resume goes on"} ${from}${lost ? `, and does ${lost} again` : ""}.`;
}

function actions({ id, kind, request, result }, part) {
  const fetched = (route, name) => () => download(path`api/v1/jobs/${id}/${route}`, name);
  if (kind === "predict" && !result.helped)
    return part.button("Download the results", fetched("output", `${request.model}-${id}.zip`), { class: "primary" });
  return (
    kind === "train" &&
    result.version && [
      part.button("TensorBoard file", fetched("tensorboard", `events.out.tfevents.${id}`)),
      compareLink(result.model, result.parent, result.version, `Compare with version ${result.parent}`, {
        class: "button primary",
      }),
    ]
  );
}

function figures(found) {
  const { kind, progress, request, result, started_at: started, finished_at: ended } = found;
  const now = found.state === "running" && !found.worker_gone ? progress : {};
  return facts({
    Published: ["train", "export"].includes(kind) &&
      result?.version && [versionLink(result.model, result.version), result.candidate && quiet(" as a candidate")],
    "From step": result?.step != null && `${count(result.step)}${request.keep === "best" ? ", the best" : ""}`,
    ...Object.fromEntries(
      Object.entries(result?.validation ?? {}).map(([name, value]) => [
        `Validation ${metricName(name)}`,
        figure(value),
      ]),
    ),
    "Training loss": figure(result?.loss ?? now.loss),
    "Stopped early": result?.stopped_early && `at step ${count(result.last_step)}`,
    Check: result?.check && badge(result.check.state),
    Fits:
      result?.fits &&
      `${result.target}${result.peak_memory_bytes ? ` in ${size(result.peak_memory_bytes)}` : ""}, not run`,
    "Learning rate": figure(now.lr),
    "Rows a second": figure(now.samples_per_second),
    "Time left": duration(now.seconds_left),
    Target: target(found),
    Submitted: moment(found.created_at),
    "Last run took": started && ended && duration(ended - started),
  });
}

/** What each kind of job shows of its result, below the figures. */
const RESULTS = {
  compile: ({ result }) => executables(result.executables.flatMap((each) => [each, each.backward]).filter(Boolean)),
  evaluate: ({ result }) =>
    section(
      `Scores on ${plural(result.samples, "sample")}`,
      scoreSections([{ title: `Version ${result.version}`, score: result }]),
    ),
  predict: ({ id, result }) =>
    result.helped
      ? note(`It did ${plural(result.shards, "shard")} of job `, jobLink(result.helped), ", which has the results.")
      : [
          section(
            `${plural(result.written, "result")}, ${count(result.failed)} failed`,
            command(`tapwise jobs output ${quoted(id)} -o results${urlFlag()}`),
          ),
          table(
            ["File", "Why it failed"],
            result.failures.map(({ input, error }) => [code(input), prose(error)]),
          ),
          result.failed > result.failures.length &&
            el("p", { class: "quiet" }, "The manifest in the download lists the other failures."),
        ],
};
