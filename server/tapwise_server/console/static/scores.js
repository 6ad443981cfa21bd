// An evaluation's scores: of one version, or of two side by side.

import { el } from "./dom.js";
import { capital, count, figure, metricName, percent } from "./format.js";
import { code, keyed, meter, quiet, section, table } from "./view.js";

const LOWER_IS_BETTER = ["abs_rel", "rmse", "mae", "loss"];
const MOST_IN_A_MATRIX = 12;

function change(metric, [before, after]) {
  if (before == null || after == null) return null;
  if (Math.abs(after - before) < 5e-5) return quiet("same");
  const isBetter = after > before !== LOWER_IS_BETTER.includes(metric);
  const amount = `${after > before ? "+" : "−"}${Math.abs(after - before).toFixed(4)}`;
  return el("span", { class: isBetter ? "good" : "bad" }, `${amount} ${isBetter ? "better" : "worse"}`);
}

/** `columns` holds one or two of {title, score}. */
export function scoreSections(columns) {
  const [titles, all] = [columns.map(({ title }) => title), columns.map(({ score }) => score.metrics)];
  const [isPair, classes] = [columns.length === 2, all.some((metrics) => metrics.classes)];
  const names = [
    ...new Set(all.flatMap((metrics) => Object.keys(metrics).filter((name) => typeof metrics[name] === "number"))),
  ];
  const overall = (name) => {
    const values = all.map((metrics) => metrics[name]);
    return [capital(metricName(name)), ...values.map(figure), ...(isPair ? [change(name, values)] : [])];
  };
  const worst = columns.filter(({ score }) => score.worst?.length);
  return [
    table(["Metric", ...titles, ...(isPair ? ["Change"] : [])], names.map(overall)),
    classes && section("Each class", byClass(titles, all)),
    worst.length > 0 && section("The worst files", el("div", { class: "grid" }, worst.map(worstFiles))),
    all.every(({ confusion }) => confusion?.length <= MOST_IN_A_MATRIX) &&
      section("Confusion", el("div", { class: "grid" }, columns.map(confusion))),
  ];
}

/** By name, since a version with a new head numbers its classes differently. */
function byClass(titles, all) {
  const found = all.map(({ classes = [] }) => Map.groupBy(classes, ({ name }) => name));
  const first = all.flatMap(({ classes = [] }) => classes)[0];
  const [metric, others, amount] =
    "iou" in first ? ["iou", ["dice"], "pixels"] : ["f1", ["precision", "recall"], "samples"];
  const cell = (each) =>
    each?.[metric] == null
      ? quiet(each ? "absent" : "no such class")
      : [
          figure(each[metric]),
          quiet(others.map((name) => ` · ${metricName(name)} ${figure(each[name]) ?? "none"}`)),
          meter(each[metric]),
        ];
  const rows = [...new Set(found.flatMap((each) => [...each.keys()]))].flatMap((name) =>
    Array.from({ length: Math.max(...found.map((each) => each.get(name)?.length ?? 0)) }, (_, at) => {
      const own = found.map((each) => each.get(name)?.[at]); // two classes may share a name
      return [
        name,
        count(own.find(Boolean)[amount]),
        ...own.map(cell),
        ...(own.length === 2
          ? [
              change(
                metric,
                own.map((each) => each?.[metric]),
              ),
            ]
          : []),
      ];
    }),
  );
  return table(
    [
      "Class",
      capital(amount),
      ...titles.map((title) => `${capital(metricName(metric))}, ${title.toLowerCase()}`),
      ...(titles[1] ? ["Change"] : []),
    ],
    rows,
  );
}

function worstFiles({ title, score: { worst } }) {
  const row = ({ input, score, label, predicted }) =>
    keyed(input, [
      [code(input), predicted != null && el("div", { class: "quiet" }, `${label}, taken for ${predicted}`)],
      figure(score),
    ]);
  return table([title, capital(metricName(worst[0].metric))], worst.map(row));
}

function confusion({ title, score: { metrics } }) {
  const names = [
    ...(metrics.confusion.length > metrics.classes.length ? ["background"] : []),
    ...metrics.classes.map(({ name }) => name),
  ];
  const row = (counts, at) => {
    const total = counts.reduce((sum, each) => sum + each, 0);
    const cell = (each) =>
      el(
        "td",
        { style: `--share: ${(each / total || 0) * 55}%`, title: count(each) },
        each ? percent(each / total) : "",
      );
    return el("tr", {}, el("th", { scope: "row", title: names[at] }, names[at]), counts.map(cell));
  };
  const head = el(
    "tr",
    {},
    el("td"),
    names.map((name) => el("th", { scope: "col", title: name }, name)),
  );
  return el(
    "figure",
    { class: "card" },
    el("figcaption", {}, el("b", {}, title), quiet("Each row is a label, and what it was taken for.")),
    el("table", { class: "matrix" }, el("tbody", {}, head, metrics.confusion.map(row))),
  );
}
