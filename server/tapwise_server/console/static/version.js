// One version: its scores, its tensors, how it was verified, and what is compiled for it.

import { call, path } from "./api.js";
import { describe } from "./compare.js";
import { el } from "./dom.js";
import { duration, figure, metricName, moment, quoted, size } from "./format.js";
import { point, tags } from "./models.js";
import {
  badge,
  code,
  command,
  facts,
  jobLink,
  link,
  live,
  prose,
  section,
  table,
  urlFlag,
  versionLink,
} from "./view.js";

export async function version(signal, name, wanted) {
  const { version: number } = await call(path`api/v1/models/${name}/versions/${wanted}`);
  const [base, reference] = [path`api/v1/models/${name}/versions/${number}`, `${name}@${number}`];
  const unscored = () => [
    el("p", { class: "quiet" }, "It has none yet. To score it on a folder of pictures and labels:"),
    command(`tapwise evaluate ${quoted(reference)} FOLDER${urlFlag()}`),
  ];
  const score = (each) => [
    describe(each),
    Object.entries(each.metrics)
      .map(([metric, value]) => `${metricName(metric)} ${figure(value)}`)
      .join(", "),
    each.job && jobLink(each.job),
  ];
  const check = ([format, { state, reason, checks }]) => {
    const worst = checks.toSorted((a, b) => a.error - b.error).at(-1);
    return [format, badge(state), figure(worst?.error), figure(worst?.tolerance), prose(reason)];
  };
  const part = await live(
    signal,
    () => Promise.all([call(base), call(`${base}/report`)]),
    ([about, report], part) => [
      el(
        "div",
        { class: "row" },
        el("span", { class: "grow" }, tags(about)),
        report.takes_files && el("a", { class: "button", href: path`#/try/${reference}` }, "Try it"),
        !about.latest && part.button("Promote", () => point(name, null, number), { class: "primary" }),
      ),
      facts({
        Model: link(path`#/models/${name}`, name),
        Parent: about.parent && versionLink(name, about.parent, `version ${about.parent}`),
        Job: about.job && jobLink(about.job),
        Engine: report.engine,
        Size: size(about.size_bytes),
        Created: moment(about.created_at),
      }),
      section("Scores", table(["Data", "Scores", "Details"], about.scores.map(score)) || unscored()),
      section(
        "Tensors",
        table(
          ["Tensor", "Name", "Type"],
          ["input", "output"].flatMap((side) =>
            report[`${side}s`].map((each) => [side, code(each.name), code(each.type)]),
          ),
        ),
      ),
      section(
        `Verification, against ${report.sample_source}`,
        table(["What", "State", "Largest error", "Tolerance", "Note"], Object.entries(report.formats).map(check)),
      ),
      section("Executables", executables(report.executables)),
    ],
    5,
  );
  return [reference, part.node];
}

export function executables(reports) {
  const strategies = ({ strategies }) =>
    strategies.length > 0 &&
    el(
      "details",
      {},
      el("summary", {}, strategies.length),
      el(
        "pre",
        {},
        strategies.map((each) => `${each.node}: ${each.strategy}\n`),
      ),
    );
  const row = (each) => [
    each.target,
    each.direction + (each.precision === "full" ? "" : `, ${each.precision}`),
    code(
      Object.entries(each.shapes)
        .map(([name, shape]) => `${name} ${shape.join("×")}`)
        .join(", "),
    ),
    duration(each.compile_seconds),
    size(each.peak_memory_bytes),
    [badge(each.checked ? "checked" : each.ran ? "ran" : "not run"), el("div", { class: "quiet" }, prose(each.note))],
    strategies(each),
  ];
  const header = ["Target", "Pass", "Shapes", "Compile", "Peak memory", "Check", "Resizes and pads"];
  return table(header, reports.map(row), "Nothing is compiled for it yet.");
}
