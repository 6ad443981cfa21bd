// A line chart.

import { el, svg } from "./dom.js";
import { figure } from "./format.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [500, 250, 58, 20, 24, 28];
const [MOST_POINTS, PROBES] = [400, 40];
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

/** Means of neighbours, since a long job has more steps than the chart has pixels. */
function thinned(points) {
  const width = Math.ceil(points.length / MOST_POINTS);
  return Array.from({ length: Math.ceil(points.length / width) }, (_, at) => {
    const group = points.slice(at * width, (at + 1) * width);
    return [group.at(-1)[0], group.reduce((sum, point) => sum + point[1], 0) / group.length];
  });
}

function ticks(low, high) {
  const rough = (high - low || Math.abs(high) || 1) / 5;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((times) => unit * times >= rough);
  const first = Math.floor(low / step);
  return Array.from({ length: Math.max(2, Math.ceil(high / step) - first + 1) }, (_, at) => (first + at) * step);
}

const nearest = (points, x) =>
  points.reduce((best, point) => (Math.abs(point[0] - x) < Math.abs(best[0] - x) ? point : best));

/**
 * `series` is name → [x, value] pairs; with no points there is no chart. The legend gives the last values, or
 * those at `mark`, which is {at, label}. `across` is the range of x, and `place` writes an x for the axis.
 */
export function chart(
  title,
  series,
  { mark, across, place = SHORT.format, unit = "step ", fromZero, hasValues = true } = {},
) {
  const finite = Object.entries(series).map(([name, points]) => [
    name,
    points.filter((point) => Number.isFinite(point[1])),
  ]);
  const lines = finite
    .filter(([, points]) => points.length)
    .map(([name, points]) => ({ name, points, drawn: thinned(points) }));
  if (!lines.length) return null;
  const [first, last] = across ?? [0, Math.max(1, mark?.at ?? 0, ...lines.map(({ points }) => points.at(-1)[0]))];
  const values = lines.flatMap(({ drawn }) => drawn.map((point) => point[1]));
  const levels = ticks(fromZero ? 0 : Math.min(...values), Math.max(...values));
  const x = (at) => LEFT + ((at - first) / (last - first)) * (WIDTH - LEFT - RIGHT);
  const y = (value) => TOP + ((levels.at(-1) - value) / (levels.at(-1) - levels[0])) * (HEIGHT - TOP - BOTTOM);
  const upright = (at) => svg("line", { x1: x(at), x2: x(at), y1: TOP, y2: HEIGHT - BOTTOM });
  const told = ({ points }) => (mark ? points.find((point) => point[0] === mark.at) : points.at(-1));
  const dot = (point) => point && svg("circle", { cx: x(point[0]), cy: y(point[1]), r: 3.5 });
  const legend = lines.map((line) => (hasValues && told(line) ? `${line.name} ${figure(told(line)[1])}` : line.name));

  // Strips that show their values while the pointer is on them. They need no script, so a redraw keeps them.
  const probe = (_, strip) => {
    const width = (WIDTH - LEFT - RIGHT) / PROBES;
    const [at] = nearest(lines[0].drawn, first + (strip / (PROBES - 1)) * (last - first));
    const read = lines.map(({ drawn }, number) =>
      svg("tspan", { class: `series-${number}`, dx: 10 }, figure(nearest(drawn, at)[1])),
    );
    const area = svg("rect", { x: LEFT + strip * width, y: 0, width, height: HEIGHT });
    return svg(
      "g",
      { class: "probe" },
      area,
      upright(at),
      svg("text", { x: LEFT, y: 13 }, unit + (across ? place(at) : at), read),
    );
  };

  const picture = svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title}: ${legend.join(", ")}` },
    levels.map((level) => [
      svg("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(level), y2: y(level) }),
      svg("text", { x: LEFT - 8, y: y(level) + 4, "text-anchor": "end" }, figure(level)),
    ]),
    ticks(first, last)
      .filter((at) => at >= first && at <= last && Number.isInteger(at))
      .map((at) => svg("text", { x: x(at), y: HEIGHT - 6, "text-anchor": "middle" }, place(at))),
    mark &&
      svg(
        "g",
        { class: "mark", "data-key": "mark" },
        upright(mark.at),
        svg("text", { x: x(mark.at), y: 16, "text-anchor": x(mark.at) > WIDTH / 2 ? "end" : "start" }, mark.label),
      ),
    lines.map((line, number) =>
      svg(
        "g",
        { class: `series-${number}`, "data-key": line.name },
        svg("polyline", {
          points: line.drawn.map(([at, value]) => `${x(at).toFixed(1)},${y(value).toFixed(1)}`).join(" "),
        }),
        dot(told(line) ?? (line.points.length === 1 && line.points[0])),
      ),
    ),
    Array.from({ length: PROBES }, probe),
  );
  const keys = legend.map((text, number) => el("span", { class: `series-${number}` }, text));
  return el(
    "figure",
    { class: "card chart", "data-key": title },
    el("figcaption", {}, el("b", {}, title), keys),
    picture,
  );
}
