// From the address to a page, and the token's form when the server asks for one.

import { token } from "./api.js";
import { compare } from "./compare.js";
import { el, fill } from "./dom.js";
import { job, jobs } from "./jobs.js";
import { model, models } from "./models.js";
import { tryOut } from "./try.js";
import { version } from "./version.js";
import { command, notify, problem } from "./view.js";
import { workers } from "./workers.js";

/** Each page takes a signal that ends with it and the address's parts, and gives [title, ...nodes]. */
const PAGES = [
  [/^(?:models)?$/, models],
  [/^models\/([^/]+)$/, model],
  [/^models\/([^/]+)\/([^/]+)$/, version],
  [/^models\/([^/]+)\/compare\/(\d+)\/(\d+)$/, compare],
  [/^jobs(?:\/before\/(\d+))?$/, jobs],
  [/^jobs\/([^/]+)$/, job],
  [/^workers$/, workers],
  [/^try(?:\/([^/]+))?$/, tryOut],
];
const [main, signOut] = [document.querySelector("main"), document.querySelector("#sign-out")];
const address = () => location.hash.replace(/^#\/?/, "");
let leaving;

async function page(signal) {
  for (const [pattern, make] of PAGES) {
    const parts = pattern.exec(address())?.slice(1);
    if (parts) return make(signal, ...parts.map((part) => part && decodeURIComponent(part)));
  }
  return ["Not found", problem("The console has no such page.")];
}

function signIn() {
  const input = el("input", { type: "password", required: true, autocomplete: "off", pattern: "\\s*[!-~]+\\s*" });
  const onsubmit = (event) => {
    event.preventDefault();
    token.set(input.value.trim());
    show();
  };
  return [
    "Sign in",
    token.get() && problem("That token is not known here, or was revoked."),
    el(
      "div",
      { class: "card start" },
      el(
        "form",
        { class: "row", onsubmit },
        el("label", { class: "grow" }, "Token", input),
        el("button", { class: "primary" }, "Continue"),
      ),
      el(
        "p",
        { class: "quiet" },
        "This server needs a token, which is kept only in this tab. An admin makes one with:",
      ),
      command("tapwise tokens create NAME --scope admin"),
    ),
  ];
}

async function show(event, make = page) {
  leaving?.abort();
  const { signal } = (leaving = new AbortController());
  main.ariaBusy = "true";
  const retry = el("button", { onclick: show }, "Try again");
  const [title, ...nodes] = await make(signal).catch((error) => ["That did not work", problem(error.message), retry]);
  if (signal.aborted) return;
  notify("");
  document.title = `${title} · Tapwise`;
  signOut.hidden = !token.get();
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.hash === `#/${address().split("/")[0] || "models"}` ? "page" : null;
  }
  fill(main, { "aria-busy": "false" }, el("h1", {}, title), nodes);
  (main.querySelector("[type=password]") ?? (event ? main : null))?.focus({ preventScroll: true });
}

signOut.addEventListener("click", (event) => {
  token.forget();
  show(event);
});
addEventListener("unauthorized", () => {
  if (main.ariaBusy === "true" || !main.querySelector("[type=password]")) show(null, async () => signIn());
});
addEventListener("hashchange", show);
show();
