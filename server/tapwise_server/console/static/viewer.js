// A result on its input: an overlay with its legend, boxes, labels, or a slice of a volume.

import { el, fill } from "./dom.js";
import { figure, percent, plural } from "./format.js";
import { meter, quiet, swatch } from "./view.js";

/** Its layout is described in `tapwise_export/media/preview.py`. */
export const PREVIEW = "application/x-tapwise-preview";
const LEAST_SIDE = 1000;
const PLANES = ["Axial", "Coronal", "Sagittal"];
/** For each plane, the patient's sides at the picture's left and right. */
const SIDES = ["RL", "RL", "AP"];

const rgb = (color) => `rgb(${color.join(" ")})`;

export async function readPreview(blob) {
  let at = new Uint8Array(await blob.arrayBuffer()).indexOf(10) + 1;
  const preview = JSON.parse(await blob.slice(0, at).text());
  for (const { name, size, shape } of preview.parts) {
    const part = blob.slice(at, (at += size));
    const inflated =
      shape && (await new Response(part.stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer());
    preview[name] = shape ? { shape, values: new Uint8Array(inflated) } : part;
  }
  return preview;
}

/** The plane of an array that lies across `axis`, at a share `depth` of it. `at` gives a pixel's place in its values. */
function planeOf({ shape, values }, axis, depth) {
  const steps = shape.map((_, at) => shape.slice(at + 1).reduce((product, side) => product * side, 1));
  const [down, along] = [0, 1, 2].filter((other) => other !== axis);
  const start = Math.floor(depth * shape[axis]) * steps[axis];
  return {
    values,
    channels: shape[3],
    rows: shape[down],
    columns: shape[along],
    at: (row, column) => start + row * steps[down] + column * steps[along],
  };
}

/** With a `palette` of RGBA by code, the plane holds codes. Otherwise it is grey or RGB. */
function bitmap(plane, palette) {
  const [image, band] = [new ImageData(plane.columns, plane.rows), plane.channels > 1 ? 1 : 0];
  const [pixels, { values }] = [new Uint32Array(image.data.buffer), plane];
  for (let row = 0, to = 0; row < plane.rows; row++) {
    for (let column = 0; column < plane.columns; column++) {
      const from = plane.at(row, column);
      pixels[to++] = palette
        ? palette[values[from]]
        : packed(values[from], values[from + band], values[from + 2 * band]);
    }
  }
  const canvas = new OffscreenCanvas(plane.columns, plane.rows);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

const packed = (red, green, blue) => red | (green << 8) | (blue << 16) | (255 << 24);

function slider(name, attributes, describe, changed) {
  const text = el("span", { class: "quiet", "aria-hidden": "true" }, describe(attributes.value));
  const oninput = ({ target }) => {
    fill(text, {}, describe(target.valueAsNumber));
    changed(target.valueAsNumber);
  };
  return el("label", { class: "slider" }, name, text, el("input", { type: "range", ...attributes, oninput }));
}

export class Viewer {
  axis = 0;
  depth = 0;
  leastScore = 0;

  constructor(preview) {
    this.preview = preview;
    this.hidden = new Set(preview.clear);
    this.opacity = preview.span ? 0.85 : 0.55;
    this.canvas = el("canvas", {
      role: "img",
      "aria-label": preview.result ? "The input" : "The result",
      onpointermove: (event) => this.#point(event),
    });
    this.beside = preview.result && el("canvas", { role: "img", "aria-label": "The result" });
    this.readout = el("p", { class: "quiet readout" });
    const controls = [
      preview.sides.length === 3 && this.#slices(),
      preview.codes &&
        slider(
          "Opacity",
          { min: 0, max: 1, step: 0.01, value: this.opacity },
          (value) => `${Math.round(value * 100)}%`,
          (opacity) => this.set({ opacity }),
        ),
      preview.span ? this.#scale() : preview.codes && this.#classes(),
      preview.boxes && this.#boxes(),
      preview.labels &&
        el(
          "ul",
          { class: "legend" },
          preview.labels.map(({ label, score }) => entry(null, label, score)),
        ),
      !(preview.codes || preview.boxes || preview.labels || preview.result) &&
        quiet("The result is a tensor, which has no picture. Save it to look at it."),
    ].filter(Boolean);
    const stage = el("div", { class: "stage" }, this.canvas, this.beside);
    this.node = el("div", { class: "viewer" }, stage, controls.length > 0 && el("aside", {}, controls, this.readout));
    this.set({});
  }

  set(changes) {
    Object.assign(this, changes);
    const { input, result, codes, colors, boxes, is_scan: isScan } = this.preview;
    const pen = this.#begin(this.canvas, input);
    if (result) this.#begin(this.beside, result);
    if (codes) {
      const palette = Uint32Array.from(colors, (color, code) => (this.hidden.has(code) ? 0 : packed(...color)));
      Object.assign(pen, { globalAlpha: this.opacity, imageSmoothingEnabled: false });
      pen.drawImage(bitmap(planeOf(codes, this.axis, this.depth), palette), 0, 0, pen.canvas.width, pen.canvas.height);
      pen.globalAlpha = 1;
    }
    boxes
      ?.toReversed()
      .filter(({ score }) => score >= this.leastScore)
      .forEach((box) => this.#drawBox(pen, box));
    if (isScan)
      [...SIDES[this.axis]].forEach((side, at) =>
        caption(pen, side, at * pen.canvas.width, pen.canvas.height / 2, [0, 0, 0]),
      );
  }

  /** Sizes a canvas to the plane's true proportions, and draws the array on it. */
  #begin(canvas, array) {
    const plane = planeOf(array, this.axis, this.depth);
    const [height, width] = this.preview.extent.toSpliced(this.axis, 1);
    const scale = Math.max(LEAST_SIDE, plane.rows, plane.columns) / Math.max(height, width);
    Object.assign(canvas, { width: Math.ceil(width * scale), height: Math.ceil(height * scale) });
    const pen = Object.assign(canvas.getContext("2d"), { imageSmoothingEnabled: !this.beside });
    pen.drawImage(bitmap(plane), 0, 0, canvas.width, canvas.height);
    return pen;
  }

  #drawBox(pen, { box, label, score, color }) {
    const [left, top, right, bottom] = box.map((edge) => (edge * pen.canvas.width) / this.preview.sides[1]);
    Object.assign(pen, { strokeStyle: rgb(color), lineWidth: textSize(pen) / 5 });
    pen.strokeRect(left, top, right - left, bottom - top);
    caption(pen, `${label} ${Math.round(score * 100)}%`, left - pen.lineWidth / 2, top, color);
  }

  #point({ offsetX, offsetY }) {
    const { codes, classes, span } = this.preview;
    if (!codes) return;
    const plane = planeOf(codes, this.axis, this.depth);
    const place = (offset, length, count) => Math.min(count - 1, Math.max(0, Math.floor((offset / length) * count)));
    const code =
      plane.values[
        plane.at(
          place(offsetY, this.canvas.clientHeight, plane.rows),
          place(offsetX, this.canvas.clientWidth, plane.columns),
        )
      ];
    const found =
      span && code < 255
        ? `about ${figure(span[0] + ((span[1] - span[0]) * code) / 254)}`
        : classes.find((each) => each.code === code)?.name;
    fill(this.readout, {}, `Under the pointer: ${found ?? "left out by the crop"}`);
  }

  /** It starts at the slice with most to see. */
  #slices() {
    const { input, is_scan: isScan } = this.preview;
    const place = el("div");
    const choose = (axis) => {
      const [count, start] = [input.shape[axis], this.#fullest(axis)];
      Object.assign(this, { axis, depth: (start + 0.5) / count });
      const describe = (slice) => `${slice + 1} of ${count}`;
      fill(
        place,
        {},
        slider("Slice", { min: 0, max: count - 1, value: start }, describe, (slice) =>
          this.set({ depth: (slice + 0.5) / count }),
        ),
      );
    };
    const onchange = ({ target }) => (choose(target.selectedIndex), this.set({}));
    choose(0);
    return [
      el(
        "label",
        {},
        "Plane",
        el(
          "select",
          { onchange },
          PLANES.map((name, axis) => el("option", {}, isScan ? name : `Across axis ${axis}`)),
        ),
      ),
      place,
    ];
  }

  #fullest(axis) {
    const { input, codes, span } = this.preview;
    const [counts, step] = [
      new Uint32Array(input.shape[axis]),
      input.shape.slice(axis + 1, 3).reduce((product, side) => product * side, 1),
    ];
    if (codes && !span)
      codes.values.forEach((code, at) => code && code < 255 && counts[Math.floor(at / step) % counts.length]++);
    const most = Math.max(...counts);
    return most ? counts.indexOf(most) : counts.length >> 1;
  }

  #classes() {
    const { classes, colors } = this.preview;
    const row = ({ code, name, share }) => {
      const onchange = ({ target }) => (this.hidden[target.checked ? "delete" : "add"](code), this.set({}));
      return entry(
        colors[code],
        name,
        share,
        el("input", { type: "checkbox", checked: !this.hidden.has(code), onchange, "aria-label": `Show ${name}` }),
      );
    };
    return el("ul", { class: "legend", "aria-label": "Legend" }, classes.map(row));
  }

  #scale() {
    const { colors, span } = this.preview;
    const stops = [0, 64, 127, 190, 254].map((code) => rgb(colors[code]));
    return el(
      "div",
      { role: "group", "aria-label": "Legend" },
      el("div", { class: "meter thick", style: `background: linear-gradient(to right, ${stops})` }),
      el(
        "div",
        { class: "ends quiet" },
        [span[0], (span[0] + span[1]) / 2, span[1]].map((value) => el("span", {}, figure(value))),
      ),
    );
  }

  #boxes() {
    const { boxes } = this.preview;
    if (!boxes.length) return quiet("The model found nothing with a score above its threshold.");
    const list = el("ul", { class: "legend", "aria-label": "Legend" });
    const kept = (least) => boxes.filter(({ score }) => score >= least);
    const show = (least) =>
      fill(
        list,
        {},
        kept(least).map(({ color, label, score }) => entry(color, label, score)),
      );
    const lowest = Math.floor(boxes.at(-1).score * 100) / 100;
    const describe = (least) => `${Math.round(least * 100)}%, ${plural(kept(least).length, "object")}`;
    const changed = (leastScore) => (show(leastScore), this.set({ leastScore }));
    return [slider("Least score", { min: lowest, max: 1, step: 0.01, value: lowest }, describe, changed), show(0)];
  }
}

const textSize = ({ canvas }) => Math.max(canvas.width, canvas.height) / 45;

/** On a patch of colour above the point, and moved inside the picture. */
function caption(pen, text, x, y, color) {
  const size = textSize(pen);
  pen.font = `600 ${size}px system-ui, sans-serif`;
  const [width, height] = [pen.measureText(text).width + size / 2, size * 1.4];
  const [left, top] = [Math.max(0, Math.min(x, pen.canvas.width - width)), Math.max(0, y - height)];
  pen.fillStyle = rgb(color);
  pen.fillRect(left, top, width, height);
  pen.fillStyle = color[0] + color[1] + color[2] > 400 ? "black" : "white";
  pen.fillText(text, left + size / 4, top + size * 1.05);
}

function entry(color, name, share, toggle) {
  const line = [toggle, color && swatch(rgb(color)), el("span", { class: "grow" }, name), quiet(percent(share))];
  return el(
    "li",
    { class: "measured" },
    el(toggle ? "label" : "div", {}, line),
    share != null && meter(share, color && rgb(color)),
  );
}
