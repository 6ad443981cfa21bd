// The pool's workers, and each device's memory with those who hold it.

import { call, everything } from "./api.js";
import { el } from "./dom.js";
import { moment, size } from "./format.js";
import { code, firstSteps, jobLink, keyed, live, quiet, section, swatch, table, tag, versionLink } from "./view.js";

const tone = (number) => `var(--series-${number % 4})`;

export async function workers(signal) {
  const load = () => Promise.all([everything("api/v1/workers"), call("api/v1/devices")]);
  const row = (each) =>
    keyed(each.id, [
      [code(each.id), el("div", { class: "quiet" }, `process ${each.pid}`)],
      each.devices.join(", ") || "CPU only",
      each.targets.map(tag),
      each.jobs.length ? each.jobs.map((id) => el("div", {}, jobLink(id))) : quiet("idle"),
      moment(each.started_at),
    ]);
  const version = ({ name, size_bytes }) => keyed(name, [versionLink(...name.split("@")), size(size_bytes)]);
  const part = await live(signal, load, ([living, { devices, loaded }]) => [
    living.length
      ? table(["Worker", "Devices", "Compiles for", "Running", "Since"], living.map(row))
      : firstSteps("No worker is alive", [
          [
            "Jobs wait until one starts. Give it the server's data folder, or the server's TAPWISE_DATABASE_URL and TAPWISE_STORE_URL.",
            "tapwise worker --data-dir DIR",
          ],
        ]),
    section("Device memory", el("div", { class: "grid" }, devices.map(device))),
    section(
      "Loaded in this server",
      table(
        ["Version", "Weights and executables"],
        loaded.map(version),
        "Nothing yet. A version loads at its first request.",
      ),
    ),
  ]);
  return ["Workers and devices", part.node];
}

function device({ id, host, target, memory_bytes: whole, holders }) {
  const held = holders.reduce((sum, holder) => sum + holder.size_bytes, 0);
  const segment = (holder, at) =>
    el("span", { style: `width: ${(holder.size_bytes / whole) * 100}%; background: ${tone(at)}` });
  const name = (text) => text.split(/(?<=^job )(\w+)/).map((piece, at) => (at % 2 ? jobLink(piece) : piece));
  const entry = (color, text, bytes) =>
    el("li", {}, swatch(color), el("span", { class: "grow" }, text), quiet(size(bytes)));
  return el(
    "figure",
    { class: "card", "data-key": `${host} ${id}` },
    el(
      "figcaption",
      {},
      el("b", {}, target),
      quiet(id === target ? host : `${id} on ${host}`),
      el("span", { class: "end" }, `${size(held)} of ${size(whole)}`),
    ),
    el("div", { class: "meter thick" }, holders.map(segment)),
    el(
      "ul",
      { class: "legend" },
      holders.map((holder, at) => entry(tone(at), name(holder.name), holder.size_bytes)),
      entry("var(--line)", "free", whole - held),
    ),
  );
}
