// The pieces that pages are made of.

import { path } from "./api.js";
import { el, fill, update } from "./dom.js";
import { capital } from "./format.js";

const SETTLE_MS = 600;
const TONES = {
  succeeded: "good",
  verified: "good",
  checked: "good",
  ready: "good",
  default: "good",
  failed: "bad",
  "worker gone": "bad",
  running: "busy",
  loading: "warn",
  candidate: "warn",
};

export const link = (href, ...text) => el("a", { href }, ...text);
export const code = (text) => el("code", {}, text);
export const quiet = (...text) => el("span", { class: "quiet" }, ...text);
export const badge = (state) => el("span", { class: `badge ${TONES[state] ?? ""}` }, state);
export const tag = (text) => el("span", { class: "badge" }, text);
export const jobLink = (id) => link(path`#/jobs/${id}`, code(id));
export const versionLink = (name, version, text = `${name}@${version}`) =>
  link(path`#/models/${name}/${version}`, text);

/** A message of the server's, which puts commands between backticks. */
export const prose = (text) => text && text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? code(part) : part));
export const sentence = (text) => text && prose(capital(text) + (/[.!?]$/.test(text) ? "" : "."));
export const problem = (text) => el("p", { class: "callout bad", role: "alert" }, prose(text));
export const note = (...text) => el("p", { class: "callout" }, ...text);
export const empty = (...text) => el("p", { class: "card quiet" }, ...text);

export const section = (title, ...content) => el("section", { "data-key": title }, el("h2", {}, title), content);
export const meter = (share, color) =>
  el(
    "span",
    { class: "meter" },
    el("span", { style: `width: ${share * 100}%; ${color ? `background: ${color}` : ""}` }),
  );
export const swatch = (color) => el("span", { class: "swatch", style: `background: ${color}` });

/** In a narrow window each row becomes a block, whose cells carry their column's name. `.key` names a row. */
export function table(header, rows, ...ifEmpty) {
  if (!rows.length) return ifEmpty.length > 0 && empty(...ifEmpty);
  const cell = (content, at) => el("td", { "data-label": header[at] }, el("div", {}, content));
  const head = el(
    "thead",
    {},
    el(
      "tr",
      {},
      header.map((text) => el("th", { scope: "col" }, text)),
    ),
  );
  const body = rows.map((cells) => el("tr", { "data-key": cells.key }, cells.map(cell)));
  return el("div", { class: "card" }, el("table", { class: header.length > 2 && "wide" }, head, el("tbody", {}, body)));
}

export const keyed = (key, cells) => Object.assign(cells, { key });

export function facts(named) {
  const known = Object.entries(named).filter(([, value]) => value === 0 || value);
  return el(
    "dl",
    {},
    known.map(([name, value]) => el("div", { "data-key": name }, el("dt", {}, name), el("dd", {}, value))),
  );
}

export function command(text) {
  const onclick = async ({ currentTarget: button }) => {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return el("div", { class: "command" }, el("pre", {}, text), isSecureContext && el("button", { onclick }, "Copy"));
}

/** For a page with nothing on it yet. Each step is [what it does, its command]. */
export function firstSteps(title, steps) {
  const listed = steps.map(([text, line]) => el("li", {}, text, line && command(line)));
  return el("div", { class: "card start" }, el("h2", {}, title), el("ol", {}, listed));
}

/** What a command needs in order to reach this server. */
export function urlFlag() {
  const url = new URL(".", location).href.replace(/\/$/, "");
  return /^http:\/\/(127\.0\.0\.1|localhost):8000$/.test(url) ? "" : ` --url ${url}`;
}

/** Shows or clears the line above the page. */
export function notify(text) {
  update(document.querySelector("#notice"), prose(text)).hidden = !text;
}

/**
 * A part of a page that is drawn from what `load` gives, now and every few seconds until the page is left.
 * `draw` gets that data and the part. A button from `part.button` does its work once, and then has it reloaded.
 */
export async function live(signal, load, draw, seconds = 2) {
  const node = el("div", { class: "live" });
  const outcome = el("div", { class: "outcome", role: "status" });
  let [asked, isBusy] = [0, false];

  /** Between a press and its release, nothing may move from under the pointer. */
  function redraw() {
    if (node.querySelector("a:active, button:active")) setTimeout(redraw, 50);
    else update(node, draw(part.data, part));
  }

  async function refresh() {
    const turn = ++asked;
    const data = await load();
    if (turn !== asked) return; // a later answer knows more
    part.data = data;
    redraw();
  }

  /** `work` gives a sentence that says what it did. */
  async function act(work) {
    if (isBusy) return;
    isBusy = true;
    fill(outcome, {});
    redraw();
    const settled = new Promise((resolve) => setTimeout(resolve, SETTLE_MS));
    const said = await work().then(
      (text) => text && el("p", { class: "callout good" }, text),
      (error) => problem(error.message),
    );
    await refresh().catch((error) => notify(error.message));
    fill(outcome, {}, said);
    setTimeout(() => said?.matches(".good") && said.remove(), 8000);
    await settled; // another button may now stand where a second click lands
    isBusy = false;
    redraw();
  }

  const button = (text, work, attributes) =>
    el(
      "button",
      {
        type: "button",
        "data-key": text,
        "aria-disabled": isBusy && "true",
        onclick: ({ detail }) => detail > 1 || act(work),
        ...attributes,
      },
      text,
    );
  const part = { node: el("div", {}, node, outcome), data: null, act, button, redraw, refresh };

  async function again() {
    if (signal.aborted) return;
    const failure = await refresh().then(
      () => "",
      (error) => error.message,
    );
    if (!signal.aborted) notify(failure);
    setTimeout(again, seconds * 1000);
  }
  await refresh();
  setTimeout(again, seconds * 1000);
  return part;
}
