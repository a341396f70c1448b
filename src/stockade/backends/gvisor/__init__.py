"""The gVisor backend: `runsc` on an OCI bundle, with no daemon.

    caller
    └─ anchor           dies with the caller; gives up root, then makes user, mount, PID and network namespaces
       ├─ mount helper  the native backend's: hands over mounts, and outlives a killed caller to remove its cgroups
       └─ runsc run     dies with the anchor; first in the PID namespace, so all below dies with it; in the cgroup
          ├─ gofer      serves the image, the scratch space and the mounts
          └─ sentry     gVisor's kernel
             └─ inside  process 1 of that kernel, which becomes the guest's supervisor

The bundle, runsc's state and the scratch space are on a tmpfs that only the anchor's mount namespace has. runsc's
control socket is abstract, so only its network namespace has that. Neither can be reached or left behind.
"""
