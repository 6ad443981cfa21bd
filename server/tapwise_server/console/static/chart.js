// A line chart over a job's steps.

import { el, figure, fill } from "./view.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [500, 250, 52, 18, 12, 26];
const MOST_POINTS = 400;
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

const shape = (tag, ...rest) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

/** Means of neighbours, since a long job has more steps than the chart has pixels. */
function thinned(points) {
  const width = Math.ceil(points.length / MOST_POINTS);
  return Array.from({ length: Math.ceil(points.length / width) }, (_, at) => {
    const group = points.slice(at * width, (at + 1) * width);
    return [group.at(-1)[0], group.reduce((sum, point) => sum + point[1], 0) / group.length];
  });
}

function ticks(low, high) {
  const rough = (high - low || Math.abs(high) || 1) / 4;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((times) => unit * times >= rough);
  const first = Math.floor(low / step);
  return Array.from({ length: Math.max(2, Math.ceil(high / step) - first + 1) }, (_, at) => (first + at) * step);
}

/** `series` is name → [step, value] pairs. With no points there is no chart. */
export function chart(title, series) {
  const lines = Object.entries(series).filter(([, points]) => points.length);
  if (!lines.length) return null;
  const drawn = lines.map(([, points]) => thinned(points));
  const steps = Math.max(1, ...drawn.map((points) => points.at(-1)[0]));
  const values = drawn.flat().map((point) => point[1]);
  const levels = ticks(Math.min(...values), Math.max(...values));
  const x = (step) => LEFT + (step / steps) * (WIDTH - LEFT - RIGHT);
  const y = (value) => TOP + ((levels.at(-1) - value) / (levels.at(-1) - levels[0])) * (HEIGHT - TOP - BOTTOM);
  const latest = lines.map(([name, points]) => `${name} ${figure(points.at(-1)[1])}`);
  const picture = shape(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title}: ${latest.join(", ")}` },
    levels.map((level) => [
      shape("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(level), y2: y(level) }),
      shape("text", { x: LEFT - 8, y: y(level) + 4, "text-anchor": "end" }, figure(level)),
    ]),
    ticks(0, steps)
      .filter((step) => step <= steps && Number.isInteger(step))
      .map((step) => shape("text", { x: x(step), y: HEIGHT - 6, "text-anchor": "middle" }, SHORT.format(step))),
    drawn.map((points, at) =>
      shape(
        "g",
        { class: `series-${at}` },
        shape("polyline", { points: points.map(([step, value]) => `${x(step)},${y(value)}`).join(" ") }),
        shape("circle", { cx: x(points.at(-1)[0]), cy: y(points.at(-1)[1]), r: 3 }),
      ),
    ),
  );
  const legend = latest.map((text, at) => el("span", { class: `series-${at}` }, text));
  return el("figure", { class: "card" }, el("figcaption", {}, title, legend), picture);
}
