// A desktop's live view. The frame holds our own viewer: all that comes from the sandbox is pixels on its canvas.

import { api } from "./api.js";
import { fill, h } from "./dom.js";
import { notice } from "./parts.js";

export function desktopPanel(id) {
  const panel = h("section.screen");
  api("POST", `sandboxes/${id}/view`).then(
    ({ address }) =>
      fill(panel, h("iframe.card", { src: address, title: "Live view of the desktop", allow: "fullscreen" })),
    (error) => fill(panel, notice("bad", error.message)),
  );
  return panel;
}
