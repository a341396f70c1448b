"""The system call policy of every backend, as data.

The numbers are Linux's, written out because the host that reads them may run another system. Filters stack, and the
strictest answer wins. The zygote loads the two large ones once, for all its descendants, and each later stage adds a
small one that takes away what it no longer needs. After a change to the policy, run `make filters`.
"""

import hashlib
import itertools
import stat
from collections.abc import Iterable, Sequence

MACHINES = ("x86_64", "aarch64")

EPERM, ENOTTY, ENOSYS, EPROTONOSUPPORT, EOPNOTSUPP, EAFNOSUPPORT = 1, 25, 38, 93, 95, 97
_PRETEND = 0  # it succeeds, and does nothing
BROKER = -1
_AF_UNIX, _AF_INET, _AF_INET6, _AF_NETLINK = 1, 2, 10, 16
_IPPROTO_UDP = 17
_W_OK, _O_PATH, _O_DIRECTORY = 2, 0o10000000, {"x86_64": 0o200000, "aarch64": 0o40000}
# CLONE_NEWNS, then CLONE_NEWCGROUP to CLONE_NEWNET.
NAMESPACE_FLAGS = tuple(1 << bit for bit in (17, *range(25, 31)))

ALLOWED = {
    "files": """
        access chdir chmod chown close close_range copy_file_range creat dup dup2 dup3 faccessat faccessat2
        fadvise64 fallocate fchdir fchmod fchmodat fchown fchownat fcntl fdatasync flock fstat fstatfs fsync
        ftruncate futimesat getcwd getdents getdents64 ioctl lchown link linkat lseek lstat mkdir mkdirat mknod
        mknodat newfstatat open openat pread64 preadv preadv2 pwrite64 pwritev pwritev2 read readahead readlink
        readlinkat readv rename renameat renameat2 rmdir sendfile splice stat statfs statx symlink symlinkat
        sync_file_range syncfs tee truncate umask unlink unlinkat utime utimensat utimes write writev""",
    "extended attributes": """
        fgetxattr flistxattr fremovexattr fsetxattr getxattr lgetxattr listxattr llistxattr lremovexattr
        lsetxattr removexattr setxattr""",
    "memory": """
        brk get_mempolicy madvise membarrier memfd_create mincore mlock mlock2 mlockall mmap mprotect mremap
        msync munlock munlockall munmap pkey_alloc pkey_free pkey_mprotect""",
    "processes and threads": """
        arch_prctl capget capset clone execve execveat exit exit_group fork futex get_robust_list getcpu getpgid
        getpgrp getpid getppid getpriority getrlimit getrusage getsid gettid ioprio_get pidfd_open prctl
        prlimit64 restart_syscall rseq sched_get_priority_max sched_get_priority_min sched_getaffinity
        sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval sched_setaffinity sched_setparam
        sched_setscheduler sched_yield set_robust_list set_tid_address setpgid setpriority setrlimit setsid
        times vfork wait4 waitid""",
    "identity: only one id is mapped, so the setters can change nothing": """
        getegid geteuid getgid getgroups getresgid getresuid getuid setfsgid setfsuid setgid setgroups setregid
        setresgid setresuid setreuid setuid""",
    "signals": """
        alarm kill pause pidfd_send_signal rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo
        rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sigaltstack signalfd signalfd4 tgkill tkill""",
    "time and the machine": """
        clock_getres clock_gettime clock_nanosleep getitimer getrandom gettimeofday nanosleep setitimer sysinfo
        time timer_create timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create
        timerfd_gettime timerfd_settime uname""",
    "waiting for events": """
        epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2
        inotify_add_watch inotify_init inotify_init1 inotify_rm_watch pipe pipe2 poll ppoll pselect6 select""",
    "sockets: the families are narrowed below": """
        accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg recvmsg sendmmsg
        sendmsg sendto setsockopt shutdown socket socketpair""",
    "System V shared memory and semaphores, private to the IPC namespace": """
        semctl semget semop semtimedop shmat shmctl shmdt shmget""",
    "a program may confine itself further": """
        landlock_add_rule landlock_create_ruleset landlock_restrict_self seccomp""",
}

# Only the zygote keeps these, and only the fork server keeps setns.
CONSTRUCTION = "mount mount_setattr move_mount open_tree pivot_root umount2 unshare"

# Everything unlisted is refused too, with ENOSYS, which makes libc fall back from clone3 and openat2, whose
# arguments a filter cannot read. These get EPERM so that the message says what happened.
REFUSED = """
    acct add_key bpf chroot clock_settime delete_module fanotify_init finit_module fsconfig fsmount fsopen fspick
    init_module io_uring_enter io_uring_register io_uring_setup ioperm iopl kcmp kexec_file_load kexec_load keyctl
    name_to_handle_at open_by_handle_at perf_event_open personality pidfd_getfd process_vm_readv process_vm_writev
    ptrace quotactl reboot request_key setdomainname sethostname settimeofday swapoff swapon syslog userfaultfd"""

# Which argument holds the mode. A set-id file in a writable mount would run as the caller, on the host.
_MODE_ARGUMENT = {"chmod": 1, "creat": 1, "fchmod": 1, "fchmodat": 2, "mknod": 1, "mknodat": 2}
_FLAGS_AND_MODE_ARGUMENTS = {"open": (1, 2), "openat": (2, 3)}
_CREATING_FLAGS = (0o100, 0o20000000)  # O_CREAT and O_TMPFILE
_FOR_IOCTL_ALONE = 3  # an access mode that neither reads nor writes, and so needs no right of Landlock's

# TIOCSTI and TIOCLINUX fake a terminal's input; TIOCSETD loads rarely used kernel code.
_REFUSED_IOCTLS = (0x5412, 0x541C, 0x5423)

# A network namespace does not confine every family: vsock, for one, reaches the hypervisor.
FAMILIES = (_AF_UNIX, _AF_INET, _AF_INET6, _AF_NETLINK)

SIGNALLING = "kill rt_sigqueueinfo rt_tgsigqueueinfo tgkill tkill"

# Conditions are (argument, comparison, value) or (argument, "MASKED_EQ", mask, value).
Condition = tuple[int, str, int] | tuple[int, str, int, int]
Rule = tuple[int | None, str, Sequence[Condition]]  # an errno or None to allow, the call, and when
Filter = tuple[int | None, Sequence[Rule]]  # the answer to all other calls, and the rules


def programs(machine: str) -> dict[str, list[Filter]]:
    """By name. Within one, the first filter that refuses a call gives the answer."""
    stages: dict[str, Filter] = {
        "allowlist": (ENOSYS, [*_answer(None, *ALLOWED.values(), CONSTRUCTION, "setns"), *_answer(EPERM, REFUSED)]),
        "refusals": (None, [*_refusals_by_argument()]),
        "fork_server": (None, _answer(EPERM, CONSTRUCTION)),
        "sandbox": (None, _sandbox_rules()),
        # Where affinity holds the `cpus` limit, changing it would lift the limit.
        "pinned": (None, [*_sandbox_rules(), *_answer(EPERM, "sched_setaffinity")]),
        # The watchdog cannot see memory that no process has mapped. Programs fall back on /dev/shm, which it can.
        "watched": (None, _answer(ENOSYS, "memfd_create shmget")),
        # It would take any amount of the host's disk between two looks. libc falls back on writing.
        "on_disk": (None, _answer(EOPNOTSUPP, "fallocate")),
        "first_process": (None, _first_process_rules()),
        "shared with the host": (None, [*_shared_with_the_host()]),
    }
    found = {name: [stage] for name, stage in stages.items()}
    for first, second in itertools.product((False, True), repeat=2):
        found[container_name(first, second)] = _container_filters(first, second)
        found[brokered_name(first, second)] = [(None, [*_brokered_guest(machine, first, second)])]
    return found


def container_name(is_gvisor: bool, has_ip: bool) -> str:
    return f"{'gVisor' if is_gvisor else 'Linux'} {'with' if has_ip else 'without'} IP"


def brokered_name(is_watched: bool, is_pinned: bool) -> str:
    return f"brokered{', watched' * is_watched}{', pinned' * is_pinned}"


def digest() -> str:
    """Of the rules, since each release of libseccomp may lay the programs out differently."""
    return hashlib.sha256(repr([programs(machine) for machine in MACHINES]).encode()).hexdigest()


def _container_filters(is_gvisor: bool, has_ip: bool) -> list[Filter]:
    """The whole policy, for a guest that builds no jail."""
    refusals = [*_sandbox_rules(), *_refusals_by_argument(), *(_first_process_rules() if is_gvisor else ())]
    no_ip: list[Rule] = [(EAFNOSUPPORT, "socket", [(0, "EQ", family)]) for family in (_AF_INET, _AF_INET6)]
    allowlist = [*_answer(None, *ALLOWED.values()), *_answer(EPERM, REFUSED)]
    return [(None, refusals), *([] if has_ip else [(None, no_ip)]), (ENOSYS, allowlist)]


def _shared_with_the_host() -> Iterable[Rule]:
    """What namespaces and read-only mounts would have kept apart, and no broker need offer."""
    yield from _answer(ENOSYS, ALLOWED["System V shared memory and semaphores, private to the IPC namespace"])
    yield from _answer(EOPNOTSUPP, ALLOWED["extended attributes"], "fallocate")
    # Others change a file through a descriptor that is only open for reading. These are for terminals, sockets and us.
    for mask, value in _all_bytes_but(0x54, 0x89, 0x21):
        yield ENOTTY, "ioctl", [(1, "MASKED_EQ", mask << 8, value << 8)]
    for request in (0x8901, 0x8902):  # they name a process to be signalled
        yield EPERM, "ioctl", [_int_is(1, request)]
    # F_SETOWN_EX likewise. F_SETLEASE holds up the host's own open(), and F_NOTIFY watches the host's folders.
    for command in (15, 1024, 1026):
        yield EPERM, "fcntl", [_int_is(1, command)]
    yield EPERM, "fcntl", [(1, "GT", 1034)]  # write hints, delegations, and whatever Linux adds next
    for name, (flags, _) in _FLAGS_AND_MODE_ARGUMENTS.items():
        yield EPERM, name, [_has(flags, _FOR_IOCTL_ALONE)]
    for name, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
        yield EOPNOTSUPP, name, [_has(flags, 0x2000_0000)]  # MSG_FASTOPEN connects
    for option in (25, 62):  # these choose a network device
        yield EPERM, "setsockopt", [_int_is(1, 1), _int_is(2, option)]
    for level in (0, 41):  # so could IP's own options; and an IPv6 socket is really IPv4
        yield _PRETEND, "setsockopt", [_int_is(1, level)]
    yield _PRETEND, "setsockopt", [_int_is(1, 6), _int_is(2, 30)]  # TCP_FASTOPEN_CONNECT
    yield EPERM, "setsockopt", [_int_is(1, 270)]  # netlink's groups
    for kind in (1, 2):  # a group's, or all of the user's
        yield EPERM, "setpriority", [_int_is(0, kind)]


def _brokered_guest(machine: str, is_watched: bool, is_pinned: bool) -> Iterable[Rule]:
    yield from _answer(
        BROKER,
        "chmod fchmod fchmodat chown fchown fchownat lchown utime utimes utimensat futimesat",
        "link linkat unlink inotify_init inotify_init1 inotify_add_watch",
        "socket bind listen connect accept accept4 getsockname getpeername clone fork vfork",
        SIGNALLING,
    )
    for name, flags in (("open", 1), ("openat", 2)):
        yield BROKER, name, [(flags, "MASKED_EQ", _O_DIRECTORY[machine] | _O_PATH, 0)]
    for name, mode in (("access", 1), ("faccessat", 2), ("faccessat2", 2)):
        yield BROKER, name, [_has(mode, _W_OK)]
    yield BROKER, "unlinkat", [_int_is(2, 0)]
    yield BROKER, "socketpair", [(1, "MASKED_EQ", 0x2, 0x2)]  # of datagrams, by either name
    yield BROKER, "prlimit64", [(0, "NE", 0), (2, "NE", 0)]
    yield BROKER, "setpriority", [(1, "NE", 0)]
    yield BROKER, "fcntl", [_int_is(1, 8)]  # F_SETOWN
    yield BROKER, "rt_sigaction", [_int_is(0, 17), (1, "NE", 0)]  # SIGCHLD
    for name in ("sched_setparam", "sched_setscheduler"):
        yield BROKER, name, [(0, "NE", 0)]
    yield (EPERM, "sched_setaffinity", ()) if is_pinned else (BROKER, "sched_setaffinity", [(0, "NE", 0)])
    yield from _answer(ENOSYS, "pidfd_send_signal", *["memfd_create"] * is_watched)
    yield _PRETEND, "prctl", [_int_is(0, 4), (1, "EQ", 0)]  # the broker has to read its memory
    yield EPERM, "seccomp", [_has(1, 1 << 3)]  # or it could be its own broker, once ours has died


def _all_bytes_but(*kept: int) -> list[tuple[int, int]]:
    """As masks and values."""
    leads = {(0xFF00 >> bits & 0xFF, each & 0xFF00 >> bits) for each in kept for bits in range(1, 9)}
    return sorted({(mask, value ^ (mask & -mask)) for mask, value in leads} - leads)


def _answer(answer: int | None, *lists_of_names: str) -> list[Rule]:
    return [(answer, name, ()) for names in lists_of_names for name in names.split()]


def _sandbox_rules() -> list[Rule]:
    lower_supervisors_limits: Rule = (EPERM, "prlimit64", [_int_is(0, 1), (2, "NE", 0)])
    return [*_answer(EPERM, CONSTRUCTION, "setns"), lower_supervisors_limits]


def _first_process_rules() -> list[Rule]:
    """Linux keeps signals from a PID namespace's first process. gVisor does not."""
    return [(EPERM, name, [_int_is(0, 1)]) for name in SIGNALLING.split()]


def _refusals_by_argument() -> Iterable[Rule]:
    for flag in NAMESPACE_FLAGS:
        yield EPERM, "clone", [_has(0, flag)]
    for request in _REFUSED_IOCTLS:
        yield EPERM, "ioctl", [_int_is(1, request)]
    for bit in (stat.S_ISUID, stat.S_ISGID):
        for name, mode in _MODE_ARGUMENT.items():
            yield EPERM, name, [_has(mode, bit)]
        for name, (flags, mode) in _FLAGS_AND_MODE_ARGUMENTS.items():
            for flag in _CREATING_FLAGS:
                yield EPERM, name, [_has(flags, flag), _has(mode, bit)]
    for family in sorted(set(range(max(FAMILIES))) - set(FAMILIES)):
        yield EAFNOSUPPORT, "socket", [(0, "EQ", family)]
    yield EAFNOSUPPORT, "socket", [(0, "GT", max(FAMILIES))]
    yield EAFNOSUPPORT, "socketpair", [(0, "NE", _AF_UNIX)]
    yield EPROTONOSUPPORT, "socket", [(0, "EQ", _AF_NETLINK), (2, "NE", 0)]
    for family in (_AF_INET, _AF_INET6):
        yield EPROTONOSUPPORT, "socket", [(0, "EQ", family), (2, "GT", _IPPROTO_UDP)]


def _has(argument: int, bits: int) -> Condition:
    return argument, "MASKED_EQ", bits, bits


def _int_is(argument: int, value: int) -> Condition:
    """The kernel reads only the low half of an int argument, so the high half must not matter here."""
    return argument, "MASKED_EQ", 0xFFFF_FFFF, value
