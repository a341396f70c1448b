"""The live view: noVNC in a person's browser, and x11vnc in the sandbox.

browser ── WebSocket ── bridge (host) ── channel ── x11vnc (guest)

`assets` and `bridge` fit any web server. `server` is the small one behind watch().
"""
