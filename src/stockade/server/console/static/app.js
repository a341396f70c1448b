// The frame around the views: the session, navigation, and the overview that every view may follow.

import { api, get, keepToken, poll, token } from "./api.js";
import { approvalsView } from "./approvals.js";
import { auditView, loggedSandboxesView } from "./audit.js";
import { fill, h, icon, redraw } from "./dom.js";
import { clock } from "./format.js";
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

const PATIENCE_MS = 5000;
const MOST_REMEMBERED = 20;

const root = document.getElementById("root");
let session = new AbortController();

function start(why) {
  session.abort();
  session = new AbortController();
  document.querySelector("dialog")?.close();
  if (token()) return showConsole(session.signal);
  addEventListener("hashchange", () => start(), { signal: session.signal });
  signIn(root, session.signal, start, why);
}

function showConsole(signal) {
  const [main, nav] = [h("main", { tabindex: -1 }), h("nav", { "aria-label": "Views" })];
  const [operator, trouble] = [h("span.operator"), h(".trouble", { role: "alert" })];
  const badges = { sandboxes: h("span.badge"), approvals: h("span.badge.urgent") };
  const memories = new Map(); // of the views, by their entry in the browser's history
  let overview, heardAt, fault, tabs, title, view, onOverview;

  function complain(error) {
    fault = error;
    const since = heardAt ? ` This page is out of touch, and shows how things were at ${clock(heardAt)}.` : "";
    redraw(trouble, error?.message ?? null, () => error && notice("bad", error.message, since, " Trying again."));
    if (error && view) announce();
    else if (error) fill(main, h("h1", "Out of touch with the server"), h("p.muted", "Requests may be waiting."));
  }

  const refresh = poll(
    signal,
    1000,
    async () => {
      overview = await get("overview", {}, PATIENCE_MS);
      heardAt = Date.now();
      if (signal.aborted) return;
      complain(null);
      if (view) announce();
      else begin();
    },
    complain,
  );

  function begin() {
    document.body.dataset.hasServer = overview.has_server ? "yes" : "";
    tabs = TABS.filter(([name]) => overview.has_server || name !== "approvals").map(([name, label, symbol]) => ({
      name,
      label,
      link: h("a", { href: `#/${name}` }, icon(symbol), label, badges[name]),
    }));
    const links = tabs.map((tab) => tab.link);
    fill(nav, links);
    addEventListener("hashchange", route, { signal });
    listenToKeys(signal, links);
    route();
  }

  function announce() {
    const waiting = overview.approvals.length;
    operator.textContent = overview.operator;
    badges.sandboxes.textContent = overview.sandboxes || "";
    badges.approvals.textContent = fault ? "?" : waiting || "";
    document.title = `${fault ? "(?) " : waiting ? `(${waiting}) ` : ""}${title} · Stockade`;
    onOverview?.();
  }

  function recall() {
    if (!history.state) history.replaceState(Math.random(), "");
    if (!memories.has(history.state)) memories.set(history.state, {});
    if (memories.size > MOST_REMEMBERED) memories.delete(memories.keys().next().value);
    return memories.get(history.state);
  }

  function route() {
    view?.abort();
    view = new AbortController();
    onOverview = null;
    const address = URL.parse(location.hash.slice(1), "http://console") ?? new URL("http://console");
    const [, name, id] = address.pathname.split("/");
    const tab = tabs.find((each) => each.name === name) ?? tabs[0];
    const sandboxes = id ? sandboxView : overview.has_server ? sandboxesView : loggedSandboxesView;
    const show = { sandboxes, approvals: approvalsView, audit: auditView }[tab.name];
    const setAddress = (hash) => history.replaceState(history.state, "", hash);
    function setQuery(given) {
      const query = String(new URLSearchParams(given));
      setAddress(`#/${[tab.name, id].filter(Boolean).join("/")}${query && `?${query}`}`);
    }
    const context = {
      id, // still escaped, and so fit for a path
      query: address.searchParams,
      signal: AbortSignal.any([signal, view.signal]),
      memory: recall(),
      cameFromHere: title === tab.label,
      overview: () => overview,
      isOutOfTouch: () => Boolean(fault),
      follow: (listener) => (onOverview = listener),
      refresh,
      setAddress,
      setQuery,
    };
    title = tab.label;
    for (const each of tabs) each.link.ariaCurrent = each === tab ? "page" : null;
    const content = show(context);
    fill(main, content);
    main.focus({ preventScroll: true });
    scrollTo(0, context.memory.scroll ?? 0);
    addEventListener("scroll", () => (context.memory.scroll = scrollY), { signal: context.signal });
    content.shown?.();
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
  fill(root, h("header.top", h("div", brand, nav, tools), trouble), main);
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

history.scrollRestoration = "manual";
addEventListener("signedout", ({ detail }) => start(detail));
addEventListener("storage", ({ key }) => (key === THEME ? applyTheme() : start("You signed out in another tab.")));
applyTheme();
start();
