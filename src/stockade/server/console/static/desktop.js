// A desktop's live view, and who has control of it. The frame holds our own viewer: all that comes from the sandbox
// is pixels on its canvas.

import { api } from "./api.js";
import { fill, h, visible } from "./dom.js";
import { chip, dialog, notice, toast } from "./parts.js";

export function desktopPanel(id, signal) {
  const frame = h("iframe.card", { title: "Live view of the desktop", allow: "fullscreen" });
  const panel = h("section.screen", { onwant: () => frame.contentWindow?.dispatchEvent(new Event("want")) });
  api("POST", `sandboxes/${id}/view`).then(
    ({ address }) => fill(panel, Object.assign(frame, { src: address })),
    (error) => fill(panel, notice("bad", error.message)),
  );
  signal.addEventListener("abort", () => {
    if (frame.contentDocument?.body?.classList.contains("mine"))
      toast(`You still have control of ${id}. Its agent waits until you hand back.`, "bad");
  });
  return panel;
}

export const controlChip = ({ control }) =>
  control && chip("warn", visible(control.holder), control.is_abandoned ? " left in control" : " has control");

/** Only where the holder's page has closed. Until then it is for them to say when the agent may see the screen. */
export function handBackButton({ id, state, control }, onChanged) {
  async function onclick() {
    const about = h(
      "p",
      [visible(control.holder), " left while in control of ", h("code", visible(id))],
      ". The agent goes on, and sees whatever is on the screen.",
    );
    const buttons = [h("button.button", "Cancel"), h("button.button.primary", { value: "yes" }, "Hand back")];
    if ((await dialog("Hand back to the agent?", about, buttons)) !== "yes") return;
    await api("POST", `sandboxes/${id}/hand-back`, { holder: control.holder }).then(
      () => toast(`The agent has control of ${id}.`),
      (error) => toast(error.message, "bad"),
    );
    onChanged();
  }
  const isOffered = state === "running" && control?.is_abandoned;
  return isOffered ? h("button.button", { onclick, "aria-label": `Hand back ${id}` }, "Hand back") : null;
}
