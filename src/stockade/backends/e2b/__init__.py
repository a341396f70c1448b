"""Our guest in a sandbox of an E2B-compatible service, reached through the official SDK.

    rental      the hosted sandbox: made, checked, renewed and killed
    tunnel      the channel, over one command's stdin and stdout
    inside      that command: a courier, and the supervisor as its child

The walls are the service's. Within them the guest adds what needs no privilege: seccomp, no_new_privs and rlimits.
"""
