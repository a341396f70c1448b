// Signing in, and becoming the first operator.

import { api, get, keepToken } from "./api.js";
import { fill, h, prose } from "./dom.js";
import { notice } from "./parts.js";

// As the server has it.
const NAME = /^[A-Za-z0-9][A-Za-z0-9._@-]*$/;
const NAME_RULE = "Use ASCII letters, digits and . _ @ - with no space or accent, and start with a letter or a digit.";

/** `why` is for a person who was signed in until now. */
export async function signIn(root, signal, onSignedIn, why) {
  const setupToken = new URLSearchParams(location.hash.slice(1)).get("setup");
  const hasOperators = await get("welcome").then(
    (reply) => reply.has_operators,
    () => true,
  );
  // A late answer must not cover the console, nor wipe a form that somebody has begun to fill in.
  const state = hasOperators ? "returning" : `first ${setupToken}`;
  if (signal.aborted || root.firstElementChild?.state === state) return;
  const enter = async (path, body) => {
    keepToken((await api("POST", path, body)).token);
    if (setupToken) history.replaceState(null, "", "#/sandboxes");
    onSignedIn();
  };
  const card = hasOperators ? returning(enter) : setupToken ? first(enter, setupToken) : nobodyYet();
  const reason = why && h("div", { role: "status" }, notice("warn", why));
  document.title = "Sign in · Stockade";
  fill(root, h("main.door", h(".brand", h("img", { src: "static/icon.svg", alt: "" }), "Stockade"), reason, card));
  root.firstElementChild.state = state;
  root.querySelector("input")?.focus();
}

function returning(enter) {
  const fields = [nameField(), field("Password", "password", { type: "password", autocomplete: "current-password" })];
  return form("Sign in", "Your decisions are recorded under your name.", fields, "Sign in", (given) =>
    enter("session", { name: given.name.trim(), password: given.password }),
  );
}

function first(enter, token) {
  const password = { type: "password", autocomplete: "new-password", minlength: 12 };
  const fields = [
    nameField(),
    field("Password", "password", { ...password, placeholder: "12 characters or more" }),
    field("Repeat it", "again", password),
  ];
  const about = "Operators watch the sandboxes and approve risky code. The audit log records their names.";
  return form("Become the first operator", about, fields, "Create operator", (given) => {
    if (given.password !== given.again) throw new Error("The two passwords differ.");
    return enter("setup", { token, name: given.name.trim(), password: given.password });
  });
}

const nobodyYet = () =>
  h(
    ".card",
    h("h1", "No operators yet"),
    h(
      "p.muted",
      "Open the set-up link that the server printed when it started. Or run this beside the server, and reload:",
    ),
    h("pre.snippet", "stockade operators add NAME"),
  );

const field = (label, name, attributes) => h("label.field", label, h("input", { name, required: true, ...attributes }));

function nameField() {
  const problem = h("span.problem", { id: "name-problem", "aria-live": "polite" });
  function oninput({ target }) {
    const name = target.value.trim();
    problem.textContent = name && !NAME.test(name) ? NAME_RULE : "";
    target.setCustomValidity(problem.textContent);
    target.ariaInvalid = problem.textContent ? "true" : null;
  }
  const typing = { autocomplete: "username", autocapitalize: "none", spellcheck: "false", maxlength: 64, oninput };
  return h(".field", field("Name", "name", { ...typing, "aria-describedby": problem.id }), problem);
}

function form(title, about, fields, action, submit) {
  const problem = h("div", { role: "alert" });
  const button = h("button.button.primary", action);
  async function onsubmit(event) {
    event.preventDefault();
    button.disabled = true;
    try {
      await submit(Object.fromEntries(new FormData(event.target)));
    } catch (error) {
      fill(problem, notice("bad", prose(error.message)));
    }
    button.disabled = false;
  }
  return h("form.card", { onsubmit }, h("h1", title), h("p.muted", about), fields, problem, button);
}
