"""A virtual machine for each sandbox: one `Machine`, under either of two monitors (`qemu`, `firecracker`).

    owner ── channel ──────────► supervisor ─ fork server ─ kernel  uid 1000, a PID namespace, a cgroup, seccomp
      │   ── control line ─────► init                               root in the VM; runs none of the agent's code
      └─ monitor                 unprivileged on the host; killed by the kernel when its owner dies

Both lines are virtio serial ports under QEMU and vsock connections under Firecracker. The VM has no other device
than those and its read-only disk.
"""
