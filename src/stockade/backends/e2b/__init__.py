"""Our guest in a sandbox of an E2B-compatible service, reached through the official SDK.

The walls are the service's. Within them the guest adds what needs no privilege: seccomp, no_new_privs and rlimits.
"""
