// Models, their versions and aliases, and each version's reports.

import { call, everything, path } from "./api.js";
import { badge, code, el, facts, figure, fill, link, moment, notify, polled, redrawn, size, table, tag } from "./view.js";

export const versionLink = (name, version, text = `${name}@${version}`) => link(path`#/models/${name}/${version}`, text);

export async function models(signal) {
  const row = ({ name, versions, aliases }) => [
    link(path`#/models/${name}`, name),
    versionLink(name, versions.at(-1), versions.at(-1)),
    versions.length,
    Object.entries(aliases).map(([alias, version]) => tag(`${alias} → ${version}`)),
  ];
  const list = redrawn((found) =>
    table(["Name", "Latest", "Versions", "Aliases"], found.map(row), "No models yet. Add one with ", code("tapwise push DIR"), "."),
  );
  await polled(async () => list.update(await everything("api/v1/models")), signal);
  return ["Models", list.node];
}

export async function model(signal, name) {
  const row = (each) => [
    versionLink(name, each.version),
    each.aliases.map(tag),
    size(each.size_bytes),
    moment(each.created_at),
    each.parent && versionLink(name, each.parent, each.parent),
    each.job && link(path`#/jobs/${each.job}`, code(each.job)),
  ];
  const list = redrawn((found) => table(["Version", "Aliases", "Size", "Created", "Parent", "Job"], found.map(row)));
  const refresh = async () => list.update((await everything(path`api/v1/models/${name}/versions`)).reverse());
  await polled(refresh, signal);
  return [name, list.node, el("h2", {}, "Point an alias at a version"), aliasForm(name, refresh)];
}

function aliasForm(name, refresh) {
  const alias = el("input", { required: true, placeholder: "production" });
  const version = el("input", { required: true, type: "number", min: 1 });
  const outcome = el("span", { role: "status" });
  const onsubmit = async (event) => {
    event.preventDefault();
    const body = JSON.stringify({ version: version.valueAsNumber });
    try {
      await call(path`api/v1/models/${name}/aliases/${alias.value.trim()}`, { method: "PUT", body });
      fill(outcome, { class: "quiet" }, `${alias.value} now means version ${version.value}.`);
      await refresh().catch((error) => notify(error.message));
    } catch (error) {
      fill(outcome, { class: "error" }, error.message);
    }
  };
  const fields = [el("label", {}, "Alias", alias), el("label", {}, "Version", version)];
  return el("form", { class: "row", onsubmit }, fields, el("button", {}, "Set"), outcome);
}

export async function version(signal, name, number) {
  const base = path`api/v1/models/${name}/versions/${number}`;
  const about = await call(base);
  const compiled = redrawn((reports) => executables(reports));
  let report;
  await polled(async () => compiled.update((report = await call(`${base}/report`)).executables), signal, 5);
  const tensors = ["input", "output"].flatMap((side) => report[`${side}s`].map((t) => [side, code(t.name), code(t.type)]));
  const checks = Object.entries(report.formats).map(([format, { state, reason, checks }]) => {
    const worst = checks.toSorted((a, b) => a.error - b.error).at(-1);
    return [format, badge(state), figure(worst?.error), figure(worst?.tolerance), reason];
  });
  return [
    `${name}@${about.version}`,
    facts({
      Model: link(path`#/models/${name}`, name),
      Aliases: about.aliases.join(", "),
      Engine: report.engine,
      Size: size(about.size_bytes),
      Created: moment(about.created_at),
      Files: report.takes_files && link(path`#/try/${`${name}@${about.version}`}`, "Try it"),
    }),
    table(["Tensor", "Name", "Type"], tensors),
    el("h2", {}, `Verification, against ${report.sample_source}`),
    table(["What", "State", "Largest error", "Tolerance", "Note"], checks),
    el("h2", {}, "Executables"),
    compiled.node,
  ];
}

export function executables(reports) {
  const strategies = ({ strategies }) =>
    strategies.length > 0 &&
    el("details", {}, el("summary", {}, strategies.length), el("pre", {}, strategies.map((s) => `${s.node}: ${s.strategy}\n`)));
  const row = (each) => [
    each.target,
    each.direction + (each.precision === "full" ? "" : `, ${each.precision}`),
    code(Object.entries(each.shapes).map(([name, shape]) => `${name} ${shape.join("×")}`).join(", ")),
    `${each.compile_seconds.toFixed(1)} s`,
    size(each.peak_memory_bytes),
    [badge(each.checked ? "checked" : each.ran ? "ran" : "not run"), el("div", { class: "quiet" }, each.note)],
    strategies(each),
  ];
  const header = ["Target", "Pass", "Shapes", "Compile", "Peak memory", "Check", "Resizes and pads"];
  return table(header, reports.map(row), "Nothing is compiled for it yet.");
}
