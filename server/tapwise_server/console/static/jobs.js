// The pool: its jobs, one job as it runs, and its workers.

import { call, events, everything, path } from "./api.js";
import { chart } from "./chart.js";
import { executables, versionLink } from "./models.js";
import { badge, code, el, empty, facts, figure, fill, link, moment, polled, problem, redrawn, table } from "./view.js";

const isActive = (job) => ["queued", "running"].includes(job.state);
const jobLink = (id) => link(path`#/jobs/${id}`, code(id));
const subject = ({ request }) => (request.version ? `${request.model}@${request.version}` : request.model);
const bar = ({ step, total }) => [el("progress", { value: step, max: total, "aria-label": "Steps" }), ` ${step}/${total}`];

export async function jobs(signal, after) {
  const row = (job) => [jobLink(job.id), job.kind, subject(job), badge(job.state), bar(job.progress), moment(job.created_at)];
  const list = redrawn((page) => [
    table(["Job", "Kind", "Of", "State", "Steps", "Submitted"], page.items.map(row), "No jobs yet. Start one with ", code("tapwise train job.yaml"), "."),
    page.next !== null && el("p", {}, link(path`#/jobs/before/${page.next}`, "Older jobs")),
  ]);
  await polled(async () => list.update(await call("api/v1/jobs?limit=50" + (after ? path`&after=${after}` : ""))), signal);
  return ["Jobs", list.node];
}

export async function workers(signal) {
  const row = (each) => [code(each.id), each.devices.join(", ") || "CPU only", each.targets.join(", "), each.jobs.map((id) => [jobLink(id), " "]), moment(each.started_at)];
  const list = redrawn((rows) =>
    table(["Worker", "Devices", "Compiles for", "Running", "Since"], rows.map(row), "No worker is alive. Start one with ", code("tapwise worker"), "."),
  );
  await polled(async () => list.update(await everything("api/v1/workers")), signal);
  return ["Workers", list.node];
}

export async function job(signal, id) {
  const url = path`api/v1/jobs/${id}`;
  const curves = new Curves(id, signal);
  const refusal = el("div");
  const act = (action) => async () => {
    fill(refusal, {});
    await call(`${url}/${action}`, { method: "POST" }).then(show, (error) => fill(refusal, {}, problem(error.message)));
  };
  const status = redrawn((found) => [
    el("div", { class: "row" }, badge(found.state), bar(found.progress), isActive(found) && el("span", { class: "quiet" }, found.progress.stage),
      isActive(found) && el("button", { onclick: act("cancel") }, "Cancel"),
      ["failed", "cancelled"].includes(found.state) && el("button", { onclick: act("resume") }, "Resume")),
    found.waiting && empty(found.waiting),
    found.error && problem(found.error),
    figures(found),
    found.result?.executables && executables(found.result.executables.flatMap((each) => [each, each.backward]).filter(Boolean)),
  ]);
  let seen;
  const show = (found) => {
    if (found.kind === "train" && (isActive(found) || found.state !== seen?.state)) curves.follow();
    status.update((seen = found));
  };
  await polled(async () => show(await call(url)), signal, 1);
  const request = el("details", {}, el("summary", {}, "Request"), el("pre", { class: "card" }, JSON.stringify(seen.request, null, 2)));
  return [`${seen.kind[0].toUpperCase()}${seen.kind.slice(1)} ${subject(seen)}`, status.node, refusal, curves.node, request];
}

function figures(found) {
  const { progress, result } = found;
  const left = found.state === "running" && progress.seconds_left != null;
  return facts({
    Published: result?.version && found.kind !== "compile" && versionLink(result.model, result.version),
    Check: result?.check?.state,
    Fits: result?.fits && `${result.target}, not run`,
    Loss: figure(result?.loss ?? progress.loss),
    "Learning rate": figure(progress.lr),
    "Rows a second": figure(progress.samples_per_second),
    "Time left": left && `${Math.floor(progress.seconds_left / 60)} min ${Math.floor(progress.seconds_left % 60)} s`,
    Submitted: moment(found.created_at),
    Ended: moment(found.finished_at),
  });
}

/** By step, so that the steps which a resumed job does again replace their first go. */
class Curves {
  node = el("div", { class: "pair" });
  #losses = new Map();
  #validations = new Map();
  #last = 0;
  #following = Promise.resolve();
  #waiting = false;

  constructor(id, signal) {
    Object.assign(this, { id, signal });
  }

  /** Reads on from the last event, once any stream in hand has ended. The job's own poll reports outages. */
  follow() {
    if (this.#waiting) return;
    this.#waiting = true;
    this.#following = this.#following.then(() => this.#read()).catch(() => {});
  }

  async #read() {
    this.#waiting = false;
    for await (const bunch of events(this.id, this.#last, this.signal)) {
      for (const { id, progress } of bunch) {
        this.#last = id;
        progress.losses?.forEach((loss, at, all) => this.#losses.set(progress.step - all.length + 1 + at, loss));
        if (progress.validation) this.#validations.set(progress.step, progress.validation);
      }
      if (bunch.length) this.#draw();
    }
  }

  #draw() {
    const measured = (name) => [...this.#validations].filter(([, all]) => name in all).map(([step, all]) => [step, all[name]]);
    fill(
      this.node,
      {},
      chart("Loss", { training: [...this.#losses], validation: measured("loss") }),
      chart("Validation", { accuracy: measured("accuracy"), "mean IoU": measured("mean_iou"), PSNR: measured("psnr") }),
    );
  }
}
