// The Try page: choosing a model and its files, and running them.

import { call, everything, path, save, send } from "./api.js";
import { el, fill } from "./dom.js";
import { duration, plural, quoted, size } from "./format.js";
import { gettingStarted, stateOf } from "./models.js";
import { code, command, link, live, note, problem, quiet, urlFlag, versionLink } from "./view.js";
import { PREVIEW, readPreview, Viewer } from "./viewer.js";

const RUN_SECONDS = 600;
const MOST_FILES = 10_000;
const LARGE_BYTES = 100 << 20;

export async function tryOut(signal, chosen) {
  const models = await everything("api/v1/models");
  if (!models.length) return ["Try a model", gettingStarted()];
  const names = models.flatMap(({ name, aliases, versions }) => [
    name,
    ...[...Object.keys(aliases), ...(versions[1] ? versions.toReversed() : [])].map((each) => `${name}@${each}`),
  ]);
  const select = el(
    "select",
    { onchange: () => choose() },
    [...new Set([...names, chosen ?? names[0]])].map((name) => el("option", { value: name }, name)),
  );
  select.value = chosen ?? names[0];
  const [slots, output] = [el("div", { class: "grid" }), el("div", { "aria-live": "polite" })];
  /** What was given for each of the model's inputs, in their order. It stays when another model is chosen. */
  const given = [];
  let takes, running;

  const begin = () => {
    running?.abort();
    return AbortSignal.any([signal, (running = new AbortController()).signal]);
  };

  async function choose() {
    const [own, reference] = [begin(), select.value];
    history.replaceState(null, "", path`#/try/${reference}`);
    takes = null;
    fill(output, {});
    const about = await metadata(reference, own).catch(
      (error) => void (own.aborted || fill(output, {}, problem(error.message))),
    );
    if (own.aborted) return;
    takes = about?.parameters.takes ? JSON.parse(about.parameters.takes) : null;
    if (about && !takes) fill(output, {}, takesTensors(reference, about));
    run();
  }

  async function run() {
    const inputs = Object.keys(takes?.inputs ?? {});
    fill(
      slots,
      {},
      inputs.map((name, at) => slot(inputs[1] && name, takes, given[at], at, accept)),
    );
    if (!inputs.length) return;
    const [own, missing] = [begin(), inputs.filter((_, at) => !given[at])];
    if (missing.length)
      return fill(output, {}, given.some(Boolean) && note("Now give a file for ", code(missing[0]), "."));
    const stop = el("button", { onclick: () => (begin(), fill(output, {})) }, "Stop");
    fill(
      output,
      {},
      el(
        "div",
        { class: "card row" },
        el("progress"),
        el("span", { class: "grow" }, `Running ${given[0].name}. The first file of a size may wait for a compile.`),
        stop,
      ),
    );
    const shown = await result(select.value, takes, given, own).catch((error) => problem(error.message));
    if (own.aborted) return;
    fill(output, {}, shown);
    status.refresh().catch(() => {}); // its own poll reports outages
  }

  /** Each of `items` is {name, files}. Several that come at once fill several inputs, or else make one case. */
  function accept(items, at) {
    if (!items.length) return;
    const inputs = Object.keys(takes?.inputs ?? {});
    if (inputs[1] && items.length === inputs.length) {
      const named = inputs.map((input) => items.find(({ name }) => name.toLowerCase().includes(input.toLowerCase())));
      given.splice(0, Infinity, ...(named.every(Boolean) && new Set(named).size === inputs.length ? named : items));
    } else {
      const files = items.flatMap((item) => item.files);
      given[
        at ??
          Math.max(
            0,
            inputs.findIndex((_, place) => !given[place]),
          )
      ] = items[1] ? { name: items[0].name, files } : items[0];
    }
    run();
  }

  for (const name of ["dragover", "dragleave", "drop"]) {
    const onDrag = (event) => {
      event.preventDefault(); // anywhere on the page, or the browser would open the file
      slots.classList.toggle("over", name === "dragover");
      const at = event.target.closest?.(".drop")?.dataset.at;
      if (name === "drop")
        dropped(event.dataTransfer).then(
          (items) => accept(items, at),
          (error) => fill(output, {}, problem(error.message)),
        );
    };
    addEventListener(name, onDrag, { signal });
  }
  addEventListener("paste", (event) => accept([...event.clipboardData.files].map(single)), { signal });

  const status = await live(
    signal,
    () => call(path`api/v1/models/${select.value.split("@")[0]}/status`),
    ({ names }) => {
      const meant = names.find(({ alias }) => alias === (select.value.split("@")[1] ?? null));
      return meant && ["loading", "failed"].includes(meant.state) && stateOf(meant);
    },
  );
  await choose();
  return ["Try a model", el("div", { class: "row" }, el("label", {}, "Model", select), status.node), slots, output];
}

/** By its version, since `v2/models/stats` is the statistics of all models and not the model of that name. */
function metadata(reference, signal) {
  const [name, version = "latest"] = reference.split("@");
  return call(path`v2/models/${name}/versions/${version}`, { signal });
}

function takesTensors(reference, { inputs }) {
  const tensors = inputs.map(
    ({ name, datatype, shape }) => `${name} ${datatype}[${shape.map((side) => (side < 0 ? "any" : side)).join(", ")}]`,
  );
  return el(
    "div",
    { class: "card start" },
    el("h2", {}, "This model takes tensors, and not files"),
    el(
      "p",
      {},
      "It expects ",
      code(tensors.join(", ")),
      ". Send arrays with the command, or see the ",
      link("docs", "API"),
      ":",
    ),
    command(
      `tapwise infer ${quoted(reference)} ${inputs.map(({ name }) => `--input ${quoted(`${name}=${name}.npy`)}`).join(" ")} -o results${urlFlag()}`,
    ),
    el(
      "p",
      {},
      "To try it on photos or scans, export it again with ",
      code("--processing FILE"),
      ", which says how a file becomes its input.",
    ),
  );
}

function slot(name, takes, given, at, accept) {
  const onchange = ({ target }) => {
    const items = [...target.files].map(single);
    target.value = ""; // or choosing the same file again would be no change
    accept(items, at);
  };
  const wanted = takes.rank === 3 ? "Drop a NIfTI file or a DICOM folder here" : "Drop or paste a photo here";
  const held = given && [
    el("b", {}, given.name),
    quiet(given.files[1] ? plural(given.files.length, "file") : size(given.files[0]?.size)),
  ];
  return el(
    "label",
    { class: `drop ${given ? "filled" : ""}`, "data-at": at },
    name && code(name),
    held || wanted,
    el("span", { class: "button" }, given ? "Choose another" : "Choose a file"),
    el("input", { type: "file", multiple: true, onchange, "aria-label": name ? `File for ${name}` : "File" }),
  );
}

const single = (file) => ({ name: file.name, files: [file] });

/** The transfer must be read before the event ends, and folders only afterwards. */
async function dropped({ items }) {
  const found = [...items]
    .filter(({ kind }) => kind === "file")
    .map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  if (!found.length) throw new Error("That was no file. Save it first, and drop the file.");
  return Promise.all(
    found.map(async ([entry, file]) =>
      entry?.isDirectory ? { name: entry.name, files: await filesIn(entry), isFolder: true } : single(file),
    ),
  );
}

async function filesIn(folder, files = []) {
  const reader = folder.createReader();
  for (
    let entries;
    files.length <= MOST_FILES && (entries = await new Promise((...ends) => reader.readEntries(...ends))).length;
  ) {
    for (const entry of entries.filter(({ name }) => !/^(\.|DICOMDIR$|Thumbs\.db$)/i.test(name))) {
      if (entry.isDirectory) await filesIn(entry, files);
      else files.push(await new Promise((...ends) => entry.file(...ends)));
    }
  }
  return files;
}

async function result(reference, takes, given, signal) {
  const body = new FormData();
  for (const [at, [input, channels]] of Object.entries(takes.inputs).entries()) {
    const { name, files, isFolder } = given[at];
    if (!files.length) throw new Error(`The folder ${name} holds no file.`);
    if (files.length > (takes.rank === 3 ? MOST_FILES : channels)) {
      const what = isFolder
        ? `${name} is a folder of ${plural(files.length, "file")}`
        : `Those are ${files.length} files`;
      const line = `tapwise predict ${quoted(reference)} ${isFolder ? quoted(name) : "FOLDER"} -o results${urlFlag()}`;
      return el(
        "div",
        { class: "card start", role: "alert" },
        el("p", {}, `${what}, and this page runs one at a time. To run them all as a job:`),
        command(line),
      );
    }
    await files[0]
      .slice(0, 1)
      .arrayBuffer()
      .catch(() => Promise.reject(new Error(`${name} cannot be read. It may have changed or moved; choose it again.`)));
    files.forEach((file) => body.append(input, file));
  }
  const [started, { name, isFolder }] = [performance.now(), given[0]];
  const read = async (response) => [response.headers, await response.blob()];
  const options = { method: "POST", body, headers: { Accept: PREVIEW }, signal, seconds: RUN_SECONDS };
  const [headers, answer] = await send(path`v2/models/${reference}/infer`, read, options).catch((error) => {
    const isLarge = !error.status && [...body.values()].reduce((sum, file) => sum + file.size, 0) > LARGE_BYTES;
    throw new Error(
      error.message.replace("the request's body", () => name) +
        (isLarge ? " The file may be over its `--max-body-mb`." : ""),
    );
  });
  const took = duration((performance.now() - started) / 1000);
  const [preview, stem] = [await readPreview(answer), isFolder ? name : name.replace(/(?<=.)(\.nii)?\.[^.]*$/i, "")];
  const [view, engine] = [
    new Viewer(preview),
    headers.get("tapwise-engine")?.replace("onnxruntime", "ONNX Runtime").replace("xla", "XLA"),
  ];
  return el(
    "figure",
    { class: "card" },
    el(
      "figcaption",
      {},
      el("b", {}, name),
      quiet(
        `${(preview.sides[2] ? preview.sides : preview.sides.toReversed()).join("×")}, by `,
        versionLink(reference.split("@")[0], headers.get("tapwise-model-version")),
        engine && ` on ${engine}`,
        `, in ${took}`,
      ),
      el(
        "span",
        { class: "end row" },
        view.canvas &&
          el(
            "button",
            { onclick: () => view.canvas.toBlob((blob) => save(blob, `${stem}-overlay.png`)) },
            "Save the picture",
          ),
        el(
          "button",
          { class: "primary", onclick: () => save(preview.file, `${stem}-result${preview.suffix}`) },
          `Save as ${preview.suffix}`,
        ),
      ),
    ),
    view.node,
  );
}
