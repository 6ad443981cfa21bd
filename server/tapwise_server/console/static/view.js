// The pieces of a page. Strings only ever become text nodes, so no user's text can be markup.

export function fill(node, attributes, ...children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.replaceChildren(...children.flat(2).filter((child) => child === 0 || child));
  return node;
}

export const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, ...children);
export const link = (href, ...text) => el("a", { href }, ...text);
export const code = (text) => el("code", {}, text);
export const problem = (text) => el("p", { class: "error", role: "alert" }, text);
export const empty = (...text) => el("p", { class: "card quiet" }, ...text);

const TONES = { succeeded: "good", verified: "good", checked: "good", failed: "bad", running: "busy" };
export const badge = (state) => el("span", { class: `badge ${TONES[state] ?? ""}` }, state);
export const tag = (text) => el("span", { class: "badge" }, text);

export function table(header, rows, ...ifEmpty) {
  if (!rows.length) return empty(...ifEmpty);
  const head = el("thead", {}, el("tr", {}, header.map((text) => el("th", { scope: "col" }, text))));
  const body = rows.map((cells) => el("tr", {}, cells.map((cell) => el("td", {}, cell))));
  return el("div", { class: "card" }, el("table", {}, head, el("tbody", {}, body)));
}

export function facts(named) {
  const known = Object.entries(named).filter(([, value]) => value === 0 || value);
  return el("dl", {}, known.map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value))));
}

/** Shows or clears the line above the page. */
export function notify(text) {
  fill(document.querySelector("#notice"), {}, text).hidden = !text;
}

/** Redraws a part only when its data has changed, and keeps the keyboard's place in it. */
export function redrawn(draw) {
  const node = el("div");
  let shown;
  const update = (data) => {
    if (shown === (shown = JSON.stringify(data))) return;
    const focused = node.contains(document.activeElement) && document.activeElement;
    fill(node, {}, draw(data));
    const same = (other) => other.tagName === focused.tagName && other.href === focused.href;
    if (focused) [...node.querySelectorAll("a, button")].find(same)?.focus();
  };
  return { node, update };
}

/** Calls `work` now, and then every few seconds until the page is left. */
export async function polled(work, signal, seconds = 2) {
  await work();
  const again = async () => {
    if (signal.aborted) return;
    const failure = await work().then(() => "", (error) => error.message);
    if (!signal.aborted) notify(failure);
    setTimeout(again, seconds * 1000);
  };
  setTimeout(again, seconds * 1000);
}

export const moment = (seconds) => seconds && new Date(seconds * 1000).toLocaleString();

export function figure(value) {
  if (value == null) return null;
  return value && Math.abs(value) < 1e-3 ? value.toExponential(1) : String(Number(value.toPrecision(4)));
}

export function size(bytes) {
  if (bytes == null) return null;
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}
