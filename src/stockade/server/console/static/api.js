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

export async function api(method, path, body, patience = 60_000) {
  const sent = token();
  let reply;
  try {
    reply = await fetch(`api/${path}`, {
      method,
      headers: { "Content-Type": "application/json", "X-Console-Token": sent ?? "" },
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(patience),
    });
  } catch {
    throw new Refusal(0, "The server does not answer.");
  }
  const content = await reply.json().catch(() => null);
  if (reply.ok && content) return content;
  if (reply.status === 401 && sent && sent === token()) {
    keepToken(null);
    dispatchEvent(new CustomEvent("signedout", { detail: content?.message }));
  }
  // An answer that was cut short, or a proxy's, says nothing of what the server did.
  if (!content?.message) throw new Refusal(0, `The server's answer (status ${reply.status}) cannot be read.`);
  throw new Refusal(reply.status, content.message);
}

export function get(path, parameters = {}, patience = undefined) {
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return api("GET", query ? `${path}?${query}` : path, undefined, patience);
}

/**
 * Runs `work` now and after each pause, never twice at once. Returns a function that cuts a pause short, whose
 * promise resolves once a run that began after the call has ended.
 */
export function poll(signal, pause, work, onRefusal) {
  let wake = () => {};
  const waiting = [];
  (async () => {
    while (!signal.aborted) {
      const served = waiting.splice(0);
      try {
        await work();
      } catch (error) {
        if (!(error instanceof Refusal)) reportError(error);
        else if (!signal.aborted) onRefusal(error);
      }
      served.forEach((resolve) => resolve());
      if (!waiting.length) await new Promise((resolve) => setTimeout((wake = resolve), pause));
    }
  })();
  return () => new Promise((resolve) => [waiting.push(resolve), wake()]);
}
