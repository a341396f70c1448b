"""The processes that build a sandbox's walls, and the fork server. Standard library only; they run from a bundle.

    caller
    └─ anchor             a fresh exec with only LD_LIBRARY_PATH; makes the jail's user namespace, then waits
       ├─ mount helper    keeps the caller's rights and view: fetches host mounts, and removes cgroups at the end
       └─ zygote          first process of the jail's PID namespace, in the read-only root; stays small
          ├─ fork server  a second exec, confined; loads IPython and `preload`
          │  └─ kernel, scripts        forked straight into a sandbox's namespaces
          └─ supervisor   first process of one sandbox
             └─ commands

The kernel kills the anchor when the caller dies, the zygote when the anchor dies, and with the zygote everything
in or below its PID namespace. Only the mount helper lives on, for the moment that it takes to clean up.

A sandbox's mount, PID, network, IPC, UTS and cgroup namespaces belong to the jail's user namespace. Its own
user namespace is made last and owns nothing, so even a capability regained there would reach none of them.

Where a container or a VM supplies the walls, `standalone` takes the place of all but the fork server.
"""
