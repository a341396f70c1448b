import RFB from "./novnc/core/rfb.js";

const element = (id) => document.getElementById(id);
const address = new URL("socket", location.href);
address.protocol = address.protocol.replace("http", "ws");
const socket = new WebSocket(address);

// Added before noVNC's own handler, which must see only the binary messages.
socket.addEventListener("message", (event) => {
  if (typeof event.data !== "string") return;
  event.stopImmediatePropagation();
  const news = JSON.parse(event.data);
  if ("problem" in news) showProblem(news.problem);
  else showControl(news);
});
socket.addEventListener("close", () => {
  document.body.classList.remove("mine");
  element("status").textContent = "Disconnected";
  element("hint").textContent = "If the desktop is still running, reload the page.";
  element("take").hidden = element("hand-back").hidden = true;
});

const view = new RFB(element("screen"), socket);
view.background = "transparent";
view.scaleViewport = true;
view.viewOnly = true; // only a courtesy: the host drops the input of anyone who lacks control

for (const [id, request] of [
  ["take", "take"],
  ["hand-back", "hand back"],
]) {
  element(id).addEventListener("click", () => socket.send(request));
}
addEventListener("beforeunload", (event) => {
  if (document.body.classList.contains("mine")) event.preventDefault();
});

function showProblem(text) {
  element("problem").textContent = text;
  element("problem").hidden = false;
}

function showControl({ sandbox, holder, mine, abandoned, may_change: mayChange }) {
  const [status, hint] = describe(holder, mine, abandoned);
  document.title = `${sandbox} · Stockade`;
  document.body.classList.toggle("mine", mine);
  element("status").textContent = status;
  element("hint").textContent = hint;
  element("take").hidden = mine || !mayChange;
  element("hand-back").hidden = holder === null || !mayChange;
  view.viewOnly = !mine;
  if (mine) view.focus();
}

function describe(holder, mine, abandoned) {
  if (holder === null) return ["View only", "The agent has the mouse and keyboard."];
  if (mine)
    return [
      "You have control",
      "The agent waits until you hand back. Programs that it started still run, and can read what you type.",
    ];
  return [
    `${holder} has control`,
    abandoned ? "Their page has closed. The agent waits until someone hands back." : "The agent is waiting.",
  ];
}
