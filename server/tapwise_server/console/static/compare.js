// Two versions side by side, on the same data, with the button that promotes one.

import { call, everything, path } from "./api.js";
import { el } from "./dom.js";
import { moment, plural, quoted, size } from "./format.js";
import { point, stateOf, tags } from "./models.js";
import { scoreSections } from "./scores.js";
import {
  badge,
  code,
  command,
  jobLink,
  link,
  live,
  note,
  quiet,
  section,
  sentence,
  urlFlag,
  versionLink,
} from "./view.js";

/** Scores can be compared only if these are the same. */
const basis = ({ dataset, split, kind, samples }) => `${kind} ${dataset} ${split} ${samples}`;
export const describe = ({ dataset, split, kind, samples }) =>
  [
    `dataset ${dataset.slice(0, 8)}`,
    split !== "all" && split,
    samples && plural(samples, "sample"),
    kind === "train" && "in training",
  ]
    .filter(Boolean)
    .join(", ");

export async function compare(signal, name, ...numbers) {
  const base = path`api/v1/models/${name}`;
  const submitted = [];
  let chosen, dataset;

  async function load() {
    const [versions, { names }, jobs, ...scores] = await Promise.all([
      everything(`${base}/versions`),
      call(`${base}/status`),
      Promise.all(submitted.map((id) => call(path`api/v1/jobs/${id}`))),
      ...numbers.map((number) => everything(`${base}/versions/${number}/scores`)),
    ]);
    return { versions, bare: names[0], jobs, scores, datasets: await everything("api/v1/datasets") };
  }

  function side({ versions, bare }, at, part) {
    const own = versions.find(({ version }) => version === Number(numbers[at]));
    const onchange = ({ target }) =>
      (location.hash = path`#/models/${name}/compare/` + numbers.with(at, target.value).join("/"));
    const options = versions
      .toReversed()
      .map(({ version }) => el("option", { "data-key": version, selected: version === own.version }, version));
    return el(
      "div",
      { class: "card" },
      el(
        "div",
        { class: "row" },
        el("label", {}, el("b", {}, "Version"), el("select", { onchange }, options)),
        el("span", { class: "grow" }, tags(own)),
        !own.latest &&
          part.button("Promote", () => point(name, null, own.version), {
            class: "primary",
            "aria-label": `Promote version ${own.version}`,
          }),
      ),
      el(
        "div",
        { class: "quiet" },
        versionLink(name, own.version),
        ` · ${size(own.size_bytes)} · ${moment(own.created_at)}`,
      ),
      el(
        "p",
        {},
        own.latest
          ? stateOf(bare)
          : quiet("Promoting it makes ", code(name), " mean this version. Aliases stay as they are."),
      ),
    );
  }

  function evaluation({ datasets, jobs, scores }, part) {
    const known = scores.flat().at(-1)?.dataset;
    dataset ??= datasets.find(({ id }) => id === known)?.id ?? datasets[0]?.id;
    const submit = async () => {
      submitted.length = 0;
      for (const version of new Set(numbers)) {
        submitted.push(
          (
            await call("api/v1/jobs", {
              method: "POST",
              json: { kind: "evaluate", model: `${name}@${version}`, dataset },
            })
          ).id,
        );
      }
    };
    const option = ({ id, size_bytes, created_at }) =>
      el(
        "option",
        { "data-key": id, value: id, selected: id === dataset },
        `${id.slice(0, 8)}, ${size(size_bytes)}, ${moment(created_at)}`,
      );
    return el(
      "div",
      { class: "card start" },
      datasets.length > 0 &&
        el(
          "div",
          { class: "row" },
          el(
            "label",
            {},
            "Dataset",
            el("select", { onchange: ({ target }) => (dataset = target.value) }, datasets.map(option)),
          ),
          part.button("Evaluate both", submit),
        ),
      jobs.map((job) => el("p", {}, badge(job.state), jobLink(job.id), " ", sentence(job.error ?? job.waiting))),
      el("p", { class: "quiet" }, "To evaluate both on a folder of yours:"),
      command(`tapwise evaluate ${numbers.map((number) => quoted(`${name}@${number}`)).join(" ")} FOLDER${urlFlag()}`),
    );
  }

  const part = await live(
    signal,
    load,
    (data, part) => {
      const [first, second] = data.scores.map((scores) => new Map(scores.map((score) => [basis(score), score])));
      const shared = [...second.keys()].filter((key) => first.has(key)).reverse();
      const key = shared.includes(chosen)
        ? chosen
        : (shared.find((each) => second.get(each).kind === "evaluate") ?? shared[0]);
      const onchange = ({ target }) => ((chosen = target.value), part.redraw());
      const option = (each) =>
        el("option", { "data-key": each, value: each, selected: each === key }, describe(second.get(each)));
      return [
        el(
          "div",
          { class: "grid even" },
          numbers.map((_, at) => side(data, at, part)),
        ),
        key &&
          section(
            "Scores",
            el("div", { class: "row" }, el("label", {}, "Measured on", el("select", { onchange }, shared.map(option)))),
            second.get(key).kind === "train" &&
              note(
                "These come from each version's own training job. Jobs with different seeds hold out different rows, so evaluate both for a fair comparison.",
              ),
            scoreSections(
              [first, second].map((scores, at) => ({ title: `Version ${numbers[at]}`, score: scores.get(key) })),
            ),
          ),
        section(key ? "Evaluate" : "These two have not been scored on the same data", evaluation(data, part)),
      ];
    },
    3,
  );
  return [
    `${name}: version ${numbers[0]} and version ${numbers[1]}`,
    el("p", {}, link(path`#/models/${name}`, "All versions")),
    part.node,
  ];
}
