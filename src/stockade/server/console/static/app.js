// The frame around the views: the session, navigation, and the overview that every view may follow.

import { api, get, keepToken, poll, token } from "./api.js";
import { approvalsView } from "./approvals.js";
import { auditView } from "./audit.js";
import { fill, h, icon, redraw } from "./dom.js";
import { listenToKeys, showKeys } from "./keyboard.js";
import { notice, toast } from "./parts.js";
import { sandboxView } from "./sandbox.js";
import { sandboxesView } from "./sandboxes.js";
import { signIn } from "./signin.js";

const THEME = "stockade.theme";
const TABS = [
  ["sandboxes", "Sandboxes", "box"],
  ["approvals", "Approvals", "shield"],
  ["audit", "Audit trail", "list"],
];

const root = document.getElementById("root");
let session = new AbortController();

function start() {
  session.abort();
  session = new AbortController();
  document.querySelector("dialog")?.close();
  if (token()) return showConsole(session.signal);
  addEventListener("hashchange", start, { signal: session.signal });
  signIn(root, session.signal, start);
}

function showConsole(signal) {
  const main = h("main", { tabindex: -1 });
  const [operator, trouble] = [h("span.operator"), h(".trouble", { role: "alert" })];
  const badges = { sandboxes: h("span.badge"), approvals: h("span.badge.urgent") };
  const tabs = TABS.map(([name, label, symbol]) => h("a", { href: `#/${name}` }, icon(symbol), label, badges[name]));
  let overview, title, view, onOverview;

  const complain = (error) =>
    redraw(trouble, error?.message ?? null, () => error && notice("bad", error.message, " Trying again."));
  const refresh = poll(
    signal,
    1000,
    async () => {
      overview = await get("overview");
      if (signal.aborted) return;
      complain(null);
      if (view) announce();
      else route();
    },
    complain,
  );

  function announce() {
    const waiting = overview.approvals.length;
    operator.textContent = overview.operator;
    badges.sandboxes.textContent = overview.sandboxes || "";
    badges.approvals.textContent = waiting || "";
    document.title = `${waiting ? `(${waiting}) ` : ""}${title} · Stockade`;
    onOverview?.(overview);
  }

  function route() {
    if (!overview) return;
    view?.abort();
    view = new AbortController();
    onOverview = null;
    const address = URL.parse(location.hash.slice(1), "http://console") ?? new URL("http://console");
    const [, name, id] = address.pathname.split("/");
    const place = Math.max(
      TABS.findIndex(([each]) => each === name),
      0,
    );
    const show = [id ? sandboxView : sandboxesView, approvalsView, auditView][place];
    title = TABS[place][1];
    tabs.forEach((tab, index) => (tab.ariaCurrent = index === place ? "page" : null));
    const context = {
      id, // still escaped, and so fit for a path
      query: address.searchParams,
      signal: AbortSignal.any([signal, view.signal]),
      overview: () => overview,
      follow: (listener) => (onOverview = listener),
      refresh,
    };
    fill(main, show(context));
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
    announce();
  }

  const brand = h(
    "a.brand",
    { href: "#/sandboxes" },
    h("img", { src: "static/icon.svg", alt: "" }),
    h("span", "Stockade"),
  );
  const tools = h(
    ".tools",
    iconButton("keyboard", "Keyboard shortcuts", showKeys),
    iconButton("theme", "Switch between light and dark", switchTheme),
    operator,
    h("button.button.quiet", { onclick: signOut }, "Sign out"),
  );
  fill(root, h("header.top", h("div", brand, h("nav", { "aria-label": "Views" }, tabs), tools)), trouble, main);
  addEventListener("hashchange", route, { signal });
  listenToKeys(signal, tabs);
}

const iconButton = (symbol, label, onclick) =>
  h("button.button.quiet", { onclick, "aria-label": label, title: label }, icon(symbol));

async function signOut() {
  try {
    await api("DELETE", "session");
    keepToken(null);
    start();
  } catch (error) {
    if (token()) toast(`You are still signed in. ${error.message}`, "bad");
  }
}

function switchTheme() {
  const usual = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (localStorage.getItem(THEME) || usual) === "dark" ? "light" : "dark";
  localStorage.setItem(THEME, next === usual ? "" : next);
  applyTheme();
}

function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(THEME) ?? "";
}

addEventListener("signedout", start);
addEventListener("storage", (event) => (event.key === THEME ? applyTheme() : start())); // from another tab
applyTheme();
start();
