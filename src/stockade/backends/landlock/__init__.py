"""For hosts that refuse user namespaces: Landlock, seccomp and a broker. It is weaker than the native backend."""
