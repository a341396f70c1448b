import RFB from "./novnc/core/rfb.js";

const element = (id) => document.getElementById(id);
// Each keeps its place and its meaning, so a second click or a held key cannot undo the first.
const [take, handBack] = [element("take"), element("hand-back")];
const offer = (button, yes) => (button.ariaDisabled = String(!yes));
const isOffered = (button) => button.ariaDisabled === "false";
const isMine = () => document.body.classList.contains("mine");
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
  offer(take, false);
  offer(handBack, false);
});

const view = new RFB(element("screen"), socket);
view.background = "transparent";
view.scaleViewport = true;
view.viewOnly = true; // only a courtesy: the host drops the input of anyone who lacks control

const canvas = element("screen").querySelector("canvas");
canvas.role = "application";
canvas.ariaLabel = "The desktop. Ctrl+Alt+Enter leaves it.";
const focusScreen = () => canvas.focus({ preventScroll: true });

take.addEventListener("click", () => (isOffered(take) ? socket.send("take") : isMine() && focusScreen()));
handBack.addEventListener("click", () => isOffered(handBack) && socket.send("hand back"));
addEventListener("beforeunload", (event) => isMine() && event.preventDefault());

const focusButton = () => (isOffered(take) ? take : handBack).focus();
addEventListener("want", focusButton); // from the console's page

let pressedOn; // what had the focus when the last key went down
function onKey(event) {
  if (!event.repeat) pressedOn = event.target;
  const leaves = event.ctrlKey && event.altKey && event.key === "Enter";
  if (leaves) focusButton();
  if (leaves || event.target !== pressedOn) {
    event.preventDefault();
    event.stopPropagation();
  }
}
addEventListener("keydown", onKey, { capture: true });
// noVNC lifts the keys that are down only when the whole window loses the focus.
canvas.addEventListener("blur", () => dispatchEvent(new Event("blur")));

function showProblem(text) {
  element("problem").textContent = text;
  element("problem").hidden = false;
}

function showControl(news) {
  const { sandbox, holder, mine, may_change: mayChange } = news;
  const isNewlyMine = mine && !isMine();
  document.title = `${sandbox} · Stockade`;
  document.body.classList.toggle("mine", mine);
  [element("status").textContent, element("hint").textContent] = describe(news);
  offer(take, !mine && mayChange);
  offer(handBack, holder !== null && mayChange);
  view.viewOnly = !mine;
  canvas.tabIndex = mine ? 0 : -1;
  if (isNewlyMine) focusScreen();
}

function describe({ holder, you, mine, abandoned }) {
  if (holder === null) return ["View only", "The agent has the mouse and keyboard."];
  if (mine)
    return [
      "You have control",
      "The agent waits, but its programs can read what you type. Ctrl+Alt+Enter moves to Hand back.",
    ];
  if (abandoned)
    return [`${holder === you ? "You" : holder} left in control`, "The agent waits until someone hands back."];
  return [holder === you ? "You have control in another page" : `${holder} has control`, "The agent is waiting."];
}
