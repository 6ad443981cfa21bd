// Calls to the server. Paths are relative, so that the console also works under a proxy's prefix.

const TOKEN = "tapwise-token";

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (value) => sessionStorage.setItem(TOKEN, value),
  forget: () => sessionStorage.removeItem(TOKEN),
};

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** A template tag that keeps each value one segment of a path. */
export const path = (texts, ...values) => String.raw(texts, ...values.map(encodeURIComponent));

export async function send(url, { headers = {}, ...options } = {}) {
  if (token.get()) headers = { ...headers, Authorization: `Bearer ${token.get()}` };
  const response = await fetch(url, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new ApiError("The server does not answer.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new ApiError(body.error ?? `The server answered ${response.status}.`, response.status);
}

export const call = async (url, options) => (await send(url, options)).json();

export async function everything(url) {
  const items = [];
  for (let after = ""; ; ) {
    const page = await call(`${url}?limit=1000${after}`);
    items.push(...page.items);
    if (page.next === null) return items;
    after = path`&after=${page.next}`;
  }
}

/** A job's events in bunches, as they come. EventSource could not send the token. */
export async function* events(job, after, signal) {
  const response = await send(path`api/v1/jobs/${job}/events?after=${after}`, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const blocks = (rest + read.value).split("\n\n");
    rest = blocks.pop();
    const stored = blocks.map((block) => /^id: (\d+)\n.*\ndata: (.*)$/.exec(block)).filter(Boolean);
    yield stored.map(([, id, data]) => ({ id: Number(id), ...JSON.parse(data) }));
  }
}
