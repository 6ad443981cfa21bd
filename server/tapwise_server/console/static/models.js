// The models, and one model: the versions that its names mean, its traffic and its versions.

import { call, everything, path } from "./api.js";
import { chart } from "./chart.js";
import { el, update } from "./dom.js";
import { count, duration, figure, metricName, moment, size } from "./format.js";
import {
  badge,
  code,
  empty,
  facts,
  firstSteps,
  jobLink,
  keyed,
  link,
  live,
  quiet,
  section,
  sentence,
  table,
  tag,
  urlFlag,
  versionLink,
} from "./view.js";

export const compareLink = (name, first, second, text, attributes) =>
  el("a", { href: path`#/models/${name}/compare/${first}/${second}`, ...attributes }, text);
export const tags = (version) => [
  version.latest && badge("default"),
  version.candidate && badge("candidate"),
  version.aliases.map(tag),
];

export const gettingStarted = () =>
  firstSteps("No models yet", [
    [
      "Export a model. Tapwise compares the result with its source, and writes a folder.",
      "tapwise export hf:microsoft/resnet-50 -o resnet",
    ],
    ["Push that folder to this server.", `tapwise push resnet --wait${urlFlag()}`],
    [
      ["Drop a photo on ", link("#/try", "Try"), ", or send one from the command line."],
      `tapwise infer resnet photo.jpg -o labels.json${urlFlag()}`,
    ],
  ]);

export async function models(signal) {
  const row = ({ name, versions, aliases, latest, candidates }) =>
    keyed(name, [
      link(path`#/models/${name}`, el("b", {}, name)),
      [versionLink(name, latest, `version ${latest}`), quiet(` of ${versions.length}`)],
      Object.entries(aliases).map(([alias, version]) => tag(`${alias} → ${version}`)),
      candidates
        .slice(-3)
        .map((version) => compareLink(name, latest, version, `compare ${version}`, { class: "badge warn" })),
      link(path`#/try/${name}`, "Try it"),
    ]);
  const header = ["Name", "Default", "Aliases", "Candidates", ""];
  const part = await live(
    signal,
    () => everything("api/v1/models"),
    (found) => (found.length ? table(header, found.map(row)) : gettingStarted()),
  );
  return ["Models", part.node];
}

export async function model(signal, name) {
  const base = path`api/v1/models/${name}`;
  const [alias, version] = [el("input", { required: true, placeholder: "production" }), el("select")];
  const below = el("div");
  const load = () => Promise.all([call(base), call(`${base}/status`), everything(`${base}/versions`)]);
  const names = await live(signal, load, ([about, status, versions], part) => {
    const newest = versions.toReversed();
    update(
      version,
      newest.map((each) => el("option", { "data-key": each.version }, each.version)),
    );
    update(
      below,
      section("Requests in the last 15 minutes", traffic(status)),
      section("Versions", versionTable(about, newest, status)),
    );
    return table(
      ["Name", "Means", "State", ""],
      status.names.map((each) => nameRow(about, each, part)),
    );
  });
  const onsubmit = (event) => {
    event.preventDefault();
    names.act(() => point(name, alias.value.trim(), Number(version.value)));
  };
  const form = el(
    "form",
    { class: "row", onsubmit },
    el("label", {}, "Alias", alias),
    el("label", {}, "Version", version),
    el("button", {}, "Set"),
  );
  return [name, el("p", {}, link(path`#/try/${name}`, "Try it")), section("Names", names.node, form), below];
}

/** Makes an alias, or with none the bare name, mean a version. The server would load it only at its first request. */
export async function point(name, alias, version) {
  if (alias === null) await call(path`api/v1/models/${name}/versions/${version}/promote`, { method: "POST" });
  else if (/^\.*$/.test(alias))
    throw new Error("An alias starts with a letter."); // a browser would take it for a step up the path
  else await call(path`api/v1/models/${name}/aliases/${alias}`, { method: "PUT", json: { version } });
  call(path`v2/models/${name}/versions/${version}/ready`).catch(() => {}); // the page's own poll tells how that goes
  return `${alias === null ? name : `${name}@${alias}`} now means version ${version}.`;
}

export function stateOf({ version, state, reason, answering }) {
  if (state === "ready") return [badge(state), `Version ${version} answers.`];
  const doing = {
    loading: "is loading",
    failed: "could not be loaded",
    unloaded: reason ? "is not loaded" : "loads at its first request",
  }[state];
  const text =
    answering === version
      ? `Version ${version} answers from ONNX Runtime while it is compiled.`
      : `${answering ? `Version ${answering} answers now. ` : ""}Version ${version} ${doing}.`;
  return [badge(state), text, reason && el("div", { class: "quiet" }, sentence(reason))];
}

function nameRow({ name, previous }, meant, part) {
  const { alias, version } = meant;
  const before = previous[alias ?? "latest"];
  const remove = async () => {
    await call(path`api/v1/models/${name}/aliases/${alias}`, { method: "DELETE" });
    return `${name}@${alias} is removed. It meant version ${version}.`;
  };
  return keyed(`@${alias ?? ""}`, [
    code(alias ? `${name}@${alias}` : name),
    versionLink(name, version, `version ${version}`),
    stateOf(meant),
    (alias || Number.isInteger(before)) &&
      el(
        "div",
        { class: "actions" },
        Number.isInteger(before) && part.button(`Roll back to version ${before}`, () => point(name, alias, before)),
        alias && part.button("Remove", remove, { class: "danger" }),
      ),
  ]);
}

function traffic({ history, total, interval_seconds: interval, elapsed_seconds: elapsed }) {
  if (!total.requests) return empty("This server has had no request for it lately.");
  const minutes = (at) => ((at + 1 - history.length) * interval) / 60;
  const curve = (value) => history.map((each, at) => [minutes(at), value(each, at)]);
  const rate = (field) => curve((each, at) => each[field] / (minutes(at) ? interval : Math.max(elapsed, 2)));
  const latency = (field) => curve((each) => each[field] && each[field] * 1000);
  const options = {
    across: [minutes(0), 0],
    unit: "",
    place: (at) => (at ? `${Number(at.toFixed(1))} min` : "now"),
    fromZero: true,
    hasValues: false,
  };
  return [
    facts({
      Requests: count(total.requests),
      Failed: count(total.failures),
      Median: duration(total.p50_seconds),
      "99th percentile": duration(total.p99_seconds),
    }),
    el(
      "div",
      { class: "grid" },
      chart("Requests a second", { all: rate("requests"), failed: total.failures ? rate("failures") : [] }, options),
      chart("Latency in ms", { median: latency("p50_seconds"), "99th percentile": latency("p99_seconds") }, options),
    ),
  ];
}

/** An evaluation if there is one, and otherwise the validation of the job that trained it. */
function headline({ scores }) {
  const score = scores.findLast(({ kind }) => kind === "evaluate") ?? scores.at(-1);
  const [metric, value] = Object.entries(score?.metrics ?? {})[0] ?? [];
  return (
    metric && [
      `${metricName(metric)} ${figure(value)}`,
      el(
        "div",
        { class: "quiet" },
        score.kind === "train" ? "in training, on " : "on ",
        code(score.dataset.slice(0, 8)),
      ),
    ]
  );
}

function versionTable({ name, latest }, versions, status) {
  const row = (each) => {
    const requests = status.versions[each.version];
    const other = each.latest ? versions.find(({ version }) => version === each.parent)?.version : latest;
    return keyed(each.version, [
      [versionLink(name, each.version), " ", tags(each)],
      headline(each),
      requests?.requests > 0 && [
        count(requests.requests),
        requests.p50_seconds && el("div", { class: "quiet" }, `median ${duration(requests.p50_seconds)}`),
      ],
      size(each.size_bytes),
      [moment(each.created_at), each.job && el("div", { class: "quiet" }, "by ", jobLink(each.job))],
      other && compareLink(name, Math.min(other, each.version), Math.max(other, each.version), `Compare with ${other}`),
    ]);
  };
  return table(["Version", "Score", "Requests", "Size", "Created", ""], versions.map(row));
}
