// Calls to the server. Paths are relative, so that the console also works under a proxy's prefix.

const TOKEN = "tapwise-token";
const TIMEOUT_SECONDS = 15;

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

/** What `read` makes of the answer, within `seconds`. A refused token is also announced on the window. */
export async function send(url, read, { headers = {}, json, signal, seconds = TIMEOUT_SECONDS, ...options } = {}) {
  const [used, limit] = [token.get(), new AbortController()];
  const timer = setTimeout(() => limit.abort(), seconds * 1000);
  try {
    const response = await fetch(url, {
      body: json && JSON.stringify(json),
      ...options,
      headers: used ? { ...headers, Authorization: `Bearer ${used}` } : headers,
      signal: AbortSignal.any([limit.signal, signal].filter(Boolean)),
    });
    if (response.ok) return await read(response);
    const body = await response.json().catch(() => ({}));
    if (response.status === 401 && used === token.get()) dispatchEvent(new Event("unauthorized"));
    throw new ApiError(body.error ?? `The server answered ${response.status}.`, response.status);
  } catch (error) {
    if (error instanceof ApiError || signal?.aborted) throw error;
    if (limit.signal.aborted)
      throw new ApiError(`The request timed out: the server has not answered for ${seconds} seconds.`);
    throw new ApiError(
      error instanceof TypeError ? "The server does not answer." : `The answer cannot be read: ${error.message}`,
    );
  } finally {
    clearTimeout(timer);
  }
}

export const call = (url, options) => send(url, (response) => response.json(), options);

/** An answer whose body may take any time to read. */
export const stream = (url, options) => send(url, (response) => response, options);

export async function everything(url) {
  const items = [];
  for (let after = ""; ;) {
    const page = await call(`${url}?limit=1000${after}`);
    items.push(...page.items);
    if (page.next === null) return items;
    after = path`&after=${page.next}`;
  }
}

/** A job's events in bunches, as they come. EventSource could not send the token. */
export async function* events(job, after, signal) {
  const response = await stream(path`api/v1/jobs/${job}/events?after=${after}`, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done;) {
    const blocks = (rest + read.value).split("\n\n");
    rest = blocks.pop();
    const stored = blocks.map((block) => /^id: (\d+)\n.*\ndata: (.*)$/.exec(block)).filter(Boolean);
    yield stored.map(([, id, data]) => ({ id: Number(id), ...JSON.parse(data) }));
  }
}

export function save(blob, name) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** A plain link could not send the token. The server may first have to fetch the file from its store. */
export const download = async (url, name) => save(await (await stream(url, { seconds: 600 })).blob(), name);
