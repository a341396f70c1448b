"""What runs in a pod. This is guest code, so it takes nothing from the host side.

    process 1    waits for the channel, takes the namespaces that the pod may make, and becomes the supervisor
    courier      started by `exec`; hands its stdin and stdout to process 1, and then only keeps the `exec` open

The channel has to come by `exec`, since `attach` would copy it into the node's logs. The supervisor has to be process
1, which the agent cannot signal and whose end is the end of every process. It exits when the channel closes, and so
when its owner dies; with no courier in time it exits too.
"""
