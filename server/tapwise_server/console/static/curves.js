// A training job's curves, read from its events.

import { events } from "./api.js";
import { chart } from "./chart.js";
import { el, update } from "./dom.js";
import { capital, count, metricName } from "./format.js";

export class Curves {
  node = el("div", { class: "grid" });
  #losses = new Map();
  #validations = new Map();
  #job;
  #signal;
  #lastEvent = 0;
  #step = 0;
  #following = Promise.resolve();
  #isWaiting = false;
  #drawing = null;

  constructor(signal) {
    this.#signal = signal;
  }

  /** Takes the job as it is now. */
  show(job) {
    const before = this.#job;
    this.#job = job;
    if (job.state !== before?.state) this.#draw();
    if (job.state !== before?.state || !job.finished_at) this.#follow();
  }

  /** Reads on from the last event, once any stream in hand has ended. The job's own poll reports outages. */
  #follow() {
    if (this.#isWaiting) return;
    this.#isWaiting = true;
    this.#following = this.#following.then(() => this.#read()).catch(() => {});
  }

  async #read() {
    this.#isWaiting = false;
    for await (const bunch of events(this.#job.id, this.#lastEvent, this.#signal)) {
      bunch.forEach((event) => this.#add(event));
      // A long job's history comes in many bunches, which are drawn together.
      if (bunch.length) this.#drawing ??= setTimeout(() => this.#draw(), 100);
    }
  }

  #add({ id, progress: { step, losses = [], validation } }) {
    const start = step - losses.length;
    // A job goes back when it resumes from a checkpoint. The steps after it belong to a run that was discarded.
    for (const values of start < this.#step ? [this.#losses, this.#validations] : []) {
      for (const known of values.keys()) if (known > start) values.delete(known);
    }
    losses.forEach((loss, at) => this.#losses.set(start + 1 + at, loss));
    if (validation) this.#validations.set(step, validation);
    [this.#lastEvent, this.#step] = [id, step];
  }

  #mark() {
    const { state, result, checkpoint_step: saved } = this.#job;
    if (result?.step != null)
      return { at: result.step, label: `${result.version ? "published" : "kept"}: step ${count(result.step)}` };
    return state !== "running" && saved > 0 ? { at: saved, label: `checkpoint: step ${count(saved)}` } : null;
  }

  #draw() {
    this.#drawing = null;
    // A resumed job that still waits for a worker has already lost the steps after its checkpoint.
    const end = this.#job.state === "queued" ? this.#job.checkpoint_step : Infinity;
    const [losses, validations] = [this.#losses, this.#validations].map((values) =>
      [...values].filter(([step]) => step <= end),
    );
    const curve = (name) => validations.filter(([, all]) => name in all).map(([step, all]) => [step, all[name]]);
    const names = [...new Set(validations.flatMap(([, all]) => Object.keys(all)))].filter((name) => name !== "loss");
    const { shares = [], others = [] } = Object.groupBy(names, (name) =>
      curve(name).every(([, value]) => value >= 0 && value <= 1) ? "shares" : "others",
    );
    const options = { mark: this.#mark() };
    update(
      this.node,
      chart("Loss", { training: losses, validation: curve("loss") }, options),
      chart("Validation", Object.fromEntries(shares.map((name) => [metricName(name), curve(name)])), options),
      others.map((name) => chart(capital(metricName(name)), { validation: curve(name) }, options)),
    );
  }
}
