"""Linux's means of confinement: raw system calls, seccomp, Landlock and cgroups."""
