// Talks to the server. The token is the half of the session that proves a request came from this page.

const TOKEN = "stockade.token";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const token = () => localStorage.getItem(TOKEN);

export function keepToken(value) {
  if (value) localStorage.setItem(TOKEN, value);
  else localStorage.removeItem(TOKEN);
}

export async function api(method, path, body) {
  const sent = token();
  let reply;
  try {
    reply = await fetch(`api/${path}`, {
      method,
      headers: { "Content-Type": "application/json", "X-Console-Token": sent ?? "" },
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(60_000),
    });
  } catch {
    throw new Refusal(0, "The server does not answer.");
  }
  const content = await reply.json().catch(() => null);
  if (reply.ok) return content;
  if (reply.status === 401 && sent && sent === token()) {
    keepToken(null);
    dispatchEvent(new Event("signedout"));
  }
  throw new Refusal(reply.status, content?.message ?? `The server answered with status ${reply.status}.`);
}

export function get(path, parameters = {}) {
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return api("GET", query ? `${path}?${query}` : path);
}

/** Runs `work` now and after each pause, never twice at once. Returns a function that cuts a pause short. */
export function poll(signal, pause, work, onRefusal) {
  let wake = () => {};
  let isWanted = false;
  (async () => {
    while (!signal.aborted) {
      isWanted = false;
      try {
        await work();
      } catch (error) {
        if (!(error instanceof Refusal)) reportError(error);
        else if (!signal.aborted) onRefusal(error);
      }
      if (!isWanted) await new Promise((resolve) => setTimeout((wake = resolve), pause));
    }
  })();
  return () => {
    isWanted = true;
    wake();
  };
}
