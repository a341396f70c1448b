"""Does for a `landlock` guest the system calls that Landlock cannot judge. Standard library only.

Seccomp stops the guest's thread and tells us. Its memory and its descriptors can change at any moment, so a call goes
on in the guest only where that is safe whatever they hold. Otherwise we make it ourselves, from our own copy.
"""
