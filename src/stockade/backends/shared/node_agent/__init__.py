"""One process on another machine that runs native sandboxes for us, and carries all their channels on one stream.

In a pod it may run `landlock` sandboxes instead.

    caller: gate, audit, proxy                            node
    Channel ─ Tunnel ─┐                                 ┌─ Tunnel ─ native sandbox
    Channel ─ Tunnel ─┴─ NodeAgent ═══ stream ═══ Node ─┴─ Tunnel ─ native sandbox

The stream starts with the agent's code, so the node needs no Stockade. Then come frames as in `wire`, where the
stream id names a sandbox:

    OPEN     caller: a Start                           EVENT    node: Started or Killed
    CONTROL  caller: destroy it                        EOF      node: its guest has hung up
    DATA     both: the next bytes of its channel       END      node: it is gone; nothing follows
    CREDIT   both: there is room for this much more    FAIL     node: NotStarted; nothing follows

On stream 0 the node greets with END. After that CONTROL is a heartbeat, which it echoes, and END dismisses it.
"""
