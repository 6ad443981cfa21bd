// One file through a model, with the result beside it.

import { call, everything, path, send } from "./api.js";
import { code, el, empty, fill, problem, table } from "./view.js";

const SUFFIXES = { "image/png": "png", "application/x-npy": "npy", "application/gzip": "nii.gz", "application/json": "json" };

export async function tryOut(signal, chosen) {
  const models = await everything("api/v1/models");
  if (!models.length) return ["Try a model", empty("No models yet. Add one with ", code("tapwise push DIR"), ".")];
  const names = models.flatMap(({ name, aliases }) => [name, ...Object.keys(aliases).map((alias) => `${name}@${alias}`)]);
  const select = el("select", {}, [...new Set([chosen ?? names[0], ...names])].map((name) => el("option", { value: name }, name)));
  const [before, after] = [el("figure", { class: "card" }), el("figure", { class: "card", "aria-live": "polite" })];
  const pair = el("div", { class: "pair", hidden: true }, before, after);
  let file, running;
  const urls = [];
  const address = (blob) => urls[urls.push(URL.createObjectURL(blob)) - 1];
  const release = () => {
    running?.abort();
    urls.splice(0).forEach(URL.revokeObjectURL);
  };

  async function run(given = file) {
    if (!(file = given)) return;
    release();
    const own = (running = new AbortController());
    pair.hidden = false;
    const onerror = (event) => event.target.replaceWith(empty("A browser cannot show this kind of file."));
    fill(before, {}, el("figcaption", {}, file.name), el("img", { src: address(file), alt: "The input", onerror }));
    fill(after, {}, el("figcaption", {}, "Running. The first file of a size may wait for a compile."));
    const shown = await result(select.value, file, address, own.signal).catch((error) => problem(error.message));
    if (!own.signal.aborted) fill(after, {}, shown);
  }

  const input = el("input", { type: "file", onchange: () => run(input.files[0]) });
  const drop = el("label", { class: "drop" }, "Drop a photo or a volume here, or", input);
  for (const name of ["dragover", "dragleave", "drop"]) {
    const onDrag = (event) => {
      event.preventDefault(); // anywhere on the page, or the browser would open the file
      drop.classList.toggle("over", name === "dragover");
      if (name === "drop") run(event.dataTransfer.files[0]);
    };
    addEventListener(name, onDrag, { signal });
  }
  select.addEventListener("change", () => run());
  signal.addEventListener("abort", release);
  return ["Try a model", el("div", { class: "row" }, el("label", {}, "Model", select)), drop, pair];
}

async function result(model, file, address, signal) {
  const formats = (await call(path`v2/models/${model}`, { signal })).parameters.formats?.split(",") ?? [];
  const headers = { "Content-Type": "image/*", Accept: formats.includes("png") ? "image/png" : "*/*" };
  const started = performance.now();
  const response = await send(path`v2/models/${model}/infer`, { method: "POST", body: file, headers, signal });
  const blob = await response.blob();
  const [url, suffix] = [address(blob), SUFFIXES[blob.type] ?? "bin"];
  const version = `${model.split("@")[0]}@${response.headers.get("tapwise-model-version")}`;
  const save = el("a", { href: url, download: `${file.name.replace(/\..*$/, "")}-result.${suffix}` }, `Save as .${suffix}`);
  const caption = el("figcaption", {}, `${version}, in ${Math.round(performance.now() - started)} ms. `, save);
  if (suffix !== "json") return [caption, suffix === "png" && el("img", { src: url, alt: "The result" })];
  const { labels } = JSON.parse(await blob.text());
  return [caption, table(["Class", "Score"], labels.map((each) => [each.label ?? each.index, `${(each.score * 100).toFixed(1)}%`]))];
}
