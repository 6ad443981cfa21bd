// From the address to a page, and the token's form when the server asks for one.

import { token } from "./api.js";
import { job, jobs, workers } from "./jobs.js";
import { model, models, version } from "./models.js";
import { tryOut } from "./try.js";
import { code, el, fill, notify, problem } from "./view.js";

/** Each page takes a signal that ends with it and the address's parts, and gives [title, ...nodes]. */
const PAGES = [
  [/^(?:models)?$/, models],
  [/^models\/([^/]+)$/, model],
  [/^models\/([^/]+)\/([^/]+)$/, version],
  [/^jobs(?:\/before\/(\d+))?$/, jobs],
  [/^jobs\/([^/]+)$/, job],
  [/^workers$/, workers],
  [/^try(?:\/([^/]+))?$/, tryOut],
];
const [main, signOut] = [document.querySelector("main"), document.querySelector("#sign-out")];
let leaving;

async function page(address, signal) {
  for (const [pattern, make] of PAGES) {
    const parts = pattern.exec(address)?.slice(1);
    if (parts) return make(signal, ...parts.map((part) => part && decodeURIComponent(part)));
  }
  return ["Not found", problem("The console has no such page.")];
}

function signIn() {
  const input = el("input", { type: "password", required: true, size: 48, autocomplete: "off", pattern: "\\s*[!-~]+\\s*" });
  const onsubmit = (event) => {
    event.preventDefault();
    token.set(input.value.trim());
    show();
  };
  return [
    "This server needs a token",
    token.get() && problem("That token is not known here, or was revoked."),
    el("p", { class: "quiet" }, "An admin makes one with ", code("tapwise tokens create"), ". It is kept only in this tab."),
    el("form", { class: "row", onsubmit }, el("label", {}, "Token", input), el("button", {}, "Continue")),
  ];
}

async function show(event) {
  leaving?.abort();
  const { signal } = (leaving = new AbortController());
  const address = location.hash.replace(/^#\/?/, "");
  const retry = el("button", { onclick: show }, "Try again");
  const [title, ...nodes] = await page(address, signal).catch((error) =>
    error.status === 401 ? signIn() : ["That did not work", problem(error.message), retry],
  );
  if (signal.aborted) return;
  notify("");
  document.title = `${title} · Tapwise`;
  signOut.hidden = !token.get();
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.hash === `#/${address.split("/")[0] || "models"}` ? "page" : null;
  }
  fill(main, {}, el("div", {}, el("h1", {}, title), nodes));
  (main.querySelector("[type=password]") ?? (event ? main : null))?.focus({ preventScroll: true });
}

signOut.addEventListener("click", (event) => {
  token.forget();
  show(event);
});
addEventListener("hashchange", show);
show();
