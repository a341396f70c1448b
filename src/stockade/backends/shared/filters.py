"""The system call policy in the two forms that a container needs, neither of which takes libseccomp on the host.

The engine's profile holds from the first instruction, but it is a single allowlist and cannot make an exception to an
allowed call. It has the names, the namespace flags of `clone` and the socket families. Podman takes a profile only as
a file on its own machine, and gVisor ignores it. So the guest, before it runs anyone else's code, also loads the whole
policy as a program that we assemble here.

The numbers of the calls that the policy names, which Linux never changes. A test compares them with libseccomp's.
"""

import functools
import json
import struct
from collections import defaultdict
from collections.abc import Sequence

from stockade.linux import seccomp
from stockade.linux.seccomp import ENOSYS, EPERM, Condition

AUDIT_ARCHITECTURES = {"x86_64": 0xC000_003E, "aarch64": 0xC000_00B7}

_LOAD, _AND, _IF_EQUAL, _IF_GREATER, _RETURN = 0x20, 0x54, 0x15, 0x25, 0x06
_ALLOW, _ERRNO, _KILL_PROCESS = 0x7FFF_0000, 0x0005_0000, 0x8000_0000
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data
_NEXT_RULE = -1
_IP_FAMILIES = (2, 10)  # Linux's AF_INET and AF_INET6

Instruction = tuple[int, int, int, int]  # operation, jump if true, jump if false, operand


@functools.cache
def profile() -> str:
    def allow_if(name: str, comparison: str, value: int) -> dict[str, object]:
        condition = {"index": 0, "op": f"SCMP_CMP_{comparison}", "value": value, "valueTwo": 0}
        return {"names": [name], "action": "SCMP_ACT_ALLOW", "args": [condition]}

    rules = [
        {"names": sorted(set(_allowed()) - {"clone", "socket"}), "action": "SCMP_ACT_ALLOW"},
        allow_if("clone", "MASKED_EQ", sum(seccomp.NAMESPACE_FLAGS)),
        *(allow_if("socket", "EQ", family) for family in seccomp.FAMILIES),
        # libc falls back from these only on ENOSYS, and an older engine cannot make that the default answer.
        {"names": ["clone3", "openat2", "fchmodat2"], "action": "SCMP_ACT_ERRNO", "errnoRet": ENOSYS},
    ]
    return json.dumps({"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": EPERM, "syscalls": rules})


def programs(is_gvisor: bool = False, has_ip: bool = True) -> dict[str, bytes]:
    """One for each processor, since only the guest knows which it has."""
    return {machine: program(machine, is_gvisor, has_ip) for machine in AUDIT_ARCHITECTURES}


@functools.cache
def program(machine: str, is_gvisor: bool = False, has_ip: bool = True) -> bytes:
    """Classic BPF. A call that is not listed gets ENOSYS, as do all those of the x32 ABI, by their high numbers."""
    cases: defaultdict[str, list[Instruction]] = defaultdict(list)
    refusals = [*seccomp.refuse(seccomp.REFUSED), *seccomp.sandbox_rules(), *seccomp.refusals_by_argument()]
    if is_gvisor:
        refusals += seccomp.first_process_rules()
    if not has_ip:
        refusals += [(seccomp.EAFNOSUPPORT, "socket", [(0, "EQ", family)]) for family in _IP_FAMILIES]
    for answer, name, conditions in refusals:
        cases[name] += _rule(conditions, _ALLOW if answer is None else _ERRNO | answer)
    for name in _allowed():
        cases[name].append((_RETURN, 0, 0, _ALLOW))

    code = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_IF_EQUAL, 1, 0, AUDIT_ARCHITECTURES[machine]),
        (_RETURN, 0, 0, _KILL_PROCESS),
        (_LOAD, 0, 0, _NUMBER),
    ]
    for name, number in numbers(machine).items():
        case = cases[name]
        assert case[-1][0] == _RETURN
        code += [(_IF_EQUAL, 0, len(case), number), *case]
    code.append((_RETURN, 0, 0, _ERRNO | ENOSYS))
    return b"".join(struct.pack("<HBBI", *instruction) for instruction in code)


def _allowed() -> list[str]:
    return " ".join(seccomp.ALLOWED.values()).split()


def _rule(conditions: Sequence[Condition], answer: int) -> list[Instruction]:
    code = [*(step for condition in conditions for step in _test(condition)), (_RETURN, 0, 0, answer)]

    def resolve(jump: int, place: int) -> int:
        return len(code) - place - 1 if jump == _NEXT_RULE else jump

    return [(op, resolve(yes, at), resolve(no, at), operand) for at, (op, yes, no, operand) in enumerate(code)]


def _test(condition: Condition) -> list[Instruction]:
    """Falls through if the condition holds. Arguments have 64 bits, and the policy's values fit in 32."""
    argument, comparison, value = condition[0], condition[1], condition[-1]
    low, high = ((_LOAD, 0, 0, _ARGUMENTS + 8 * argument + half) for half in (0, 4))
    return {
        "MASKED_EQ": [low, (_AND, 0, 0, condition[2]), (_IF_EQUAL, 0, _NEXT_RULE, value)],
        "EQ": [high, (_IF_EQUAL, 0, _NEXT_RULE, 0), low, (_IF_EQUAL, 0, _NEXT_RULE, value)],
        "NE": [high, (_IF_EQUAL, 0, 2, 0), low, (_IF_EQUAL, _NEXT_RULE, 0, value)],
        "GT": [high, (_IF_EQUAL, 0, 2, 0), low, (_IF_GREATER, 0, _NEXT_RULE, value)],
    }[comparison]


_TABLES = {
    "x86_64": """
        read=0 write=1 open=2 close=3 stat=4 fstat=5 lstat=6 poll=7 lseek=8 mmap=9 mprotect=10 munmap=11 brk=12
        rt_sigaction=13 rt_sigprocmask=14 rt_sigreturn=15 ioctl=16 pread64=17 pwrite64=18 readv=19 writev=20
        access=21 pipe=22 select=23 sched_yield=24 mremap=25 msync=26 mincore=27 madvise=28 shmget=29 shmat=30
        shmctl=31 dup=32 dup2=33 pause=34 nanosleep=35 getitimer=36 alarm=37 setitimer=38 getpid=39 sendfile=40
        socket=41 connect=42 accept=43 sendto=44 recvfrom=45 sendmsg=46 recvmsg=47 shutdown=48 bind=49 listen=50
        getsockname=51 getpeername=52 socketpair=53 setsockopt=54 getsockopt=55 clone=56 fork=57 vfork=58
        execve=59 exit=60 wait4=61 kill=62 uname=63 semget=64 semop=65 semctl=66 shmdt=67 fcntl=72 flock=73
        fsync=74 fdatasync=75 truncate=76 ftruncate=77 getdents=78 getcwd=79 chdir=80 fchdir=81 rename=82 mkdir=83
        rmdir=84 creat=85 link=86 unlink=87 symlink=88 readlink=89 chmod=90 fchmod=91 chown=92 fchown=93 lchown=94
        umask=95 gettimeofday=96 getrlimit=97 getrusage=98 sysinfo=99 times=100 ptrace=101 getuid=102 syslog=103
        getgid=104 setuid=105 setgid=106 geteuid=107 getegid=108 setpgid=109 getppid=110 getpgrp=111 setsid=112
        setreuid=113 setregid=114 getgroups=115 setgroups=116 setresuid=117 getresuid=118 setresgid=119
        getresgid=120 getpgid=121 setfsuid=122 setfsgid=123 getsid=124 capget=125 capset=126 rt_sigpending=127
        rt_sigtimedwait=128 rt_sigqueueinfo=129 rt_sigsuspend=130 sigaltstack=131 utime=132 mknod=133
        personality=135 statfs=137 fstatfs=138 getpriority=140 setpriority=141 sched_setparam=142
        sched_getparam=143 sched_setscheduler=144 sched_getscheduler=145 sched_get_priority_max=146
        sched_get_priority_min=147 sched_rr_get_interval=148 mlock=149 munlock=150 mlockall=151 munlockall=152
        pivot_root=155 prctl=157 arch_prctl=158 setrlimit=160 chroot=161 acct=163 settimeofday=164 mount=165
        umount2=166 swapon=167 swapoff=168 reboot=169 sethostname=170 setdomainname=171 iopl=172 ioperm=173
        init_module=175 delete_module=176 quotactl=179 gettid=186 readahead=187 setxattr=188 lsetxattr=189
        fsetxattr=190 getxattr=191 lgetxattr=192 fgetxattr=193 listxattr=194 llistxattr=195 flistxattr=196
        removexattr=197 lremovexattr=198 fremovexattr=199 tkill=200 time=201 futex=202 sched_setaffinity=203
        sched_getaffinity=204 epoll_create=213 getdents64=217 set_tid_address=218 restart_syscall=219
        semtimedop=220 fadvise64=221 timer_create=222 timer_settime=223 timer_gettime=224 timer_getoverrun=225
        timer_delete=226 clock_settime=227 clock_gettime=228 clock_getres=229 clock_nanosleep=230 exit_group=231
        epoll_wait=232 epoll_ctl=233 tgkill=234 utimes=235 get_mempolicy=239 kexec_load=246 waitid=247 add_key=248
        request_key=249 keyctl=250 ioprio_get=252 inotify_init=253 inotify_add_watch=254 inotify_rm_watch=255
        openat=257 mkdirat=258 mknodat=259 fchownat=260 futimesat=261 newfstatat=262 unlinkat=263 renameat=264
        linkat=265 symlinkat=266 readlinkat=267 fchmodat=268 faccessat=269 pselect6=270 ppoll=271 unshare=272
        set_robust_list=273 get_robust_list=274 splice=275 tee=276 sync_file_range=277 utimensat=280
        epoll_pwait=281 signalfd=282 timerfd_create=283 eventfd=284 fallocate=285 timerfd_settime=286
        timerfd_gettime=287 accept4=288 signalfd4=289 eventfd2=290 epoll_create1=291 dup3=292 pipe2=293
        inotify_init1=294 preadv=295 pwritev=296 rt_tgsigqueueinfo=297 perf_event_open=298 recvmmsg=299
        fanotify_init=300 prlimit64=302 name_to_handle_at=303 open_by_handle_at=304 syncfs=306 sendmmsg=307
        setns=308 getcpu=309 process_vm_readv=310 process_vm_writev=311 kcmp=312 finit_module=313
        sched_getattr=315 renameat2=316 seccomp=317 getrandom=318 memfd_create=319 kexec_file_load=320 bpf=321
        execveat=322 userfaultfd=323 membarrier=324 mlock2=325 copy_file_range=326 preadv2=327 pwritev2=328
        pkey_mprotect=329 pkey_alloc=330 pkey_free=331 statx=332 rseq=334 pidfd_send_signal=424 io_uring_setup=425
        io_uring_enter=426 io_uring_register=427 open_tree=428 move_mount=429 fsopen=430 fsconfig=431 fsmount=432
        fspick=433 pidfd_open=434 close_range=436 pidfd_getfd=438 faccessat2=439 epoll_pwait2=441
        mount_setattr=442 landlock_create_ruleset=444 landlock_add_rule=445 landlock_restrict_self=446""",
    "aarch64": """
        setxattr=5 lsetxattr=6 fsetxattr=7 getxattr=8 lgetxattr=9 fgetxattr=10 listxattr=11 llistxattr=12
        flistxattr=13 removexattr=14 lremovexattr=15 fremovexattr=16 getcwd=17 eventfd2=19 epoll_create1=20
        epoll_ctl=21 epoll_pwait=22 dup=23 dup3=24 fcntl=25 inotify_init1=26 inotify_add_watch=27
        inotify_rm_watch=28 ioctl=29 ioprio_get=31 flock=32 mknodat=33 mkdirat=34 unlinkat=35 symlinkat=36
        linkat=37 renameat=38 umount2=39 mount=40 pivot_root=41 statfs=43 fstatfs=44 truncate=45 ftruncate=46
        fallocate=47 faccessat=48 chdir=49 fchdir=50 chroot=51 fchmod=52 fchmodat=53 fchownat=54 fchown=55
        openat=56 close=57 pipe2=59 quotactl=60 getdents64=61 lseek=62 read=63 write=64 readv=65 writev=66
        pread64=67 pwrite64=68 preadv=69 pwritev=70 sendfile=71 pselect6=72 ppoll=73 signalfd4=74 splice=76 tee=77
        readlinkat=78 newfstatat=79 fstat=80 fsync=82 fdatasync=83 sync_file_range=84 timerfd_create=85
        timerfd_settime=86 timerfd_gettime=87 utimensat=88 acct=89 capget=90 capset=91 personality=92 exit=93
        exit_group=94 waitid=95 set_tid_address=96 unshare=97 futex=98 set_robust_list=99 get_robust_list=100
        nanosleep=101 getitimer=102 setitimer=103 kexec_load=104 init_module=105 delete_module=106
        timer_create=107 timer_gettime=108 timer_getoverrun=109 timer_settime=110 timer_delete=111
        clock_settime=112 clock_gettime=113 clock_getres=114 clock_nanosleep=115 syslog=116 ptrace=117
        sched_setparam=118 sched_setscheduler=119 sched_getscheduler=120 sched_getparam=121 sched_setaffinity=122
        sched_getaffinity=123 sched_yield=124 sched_get_priority_max=125 sched_get_priority_min=126
        sched_rr_get_interval=127 restart_syscall=128 kill=129 tkill=130 tgkill=131 sigaltstack=132
        rt_sigsuspend=133 rt_sigaction=134 rt_sigprocmask=135 rt_sigpending=136 rt_sigtimedwait=137
        rt_sigqueueinfo=138 rt_sigreturn=139 setpriority=140 getpriority=141 reboot=142 setregid=143 setgid=144
        setreuid=145 setuid=146 setresuid=147 getresuid=148 setresgid=149 getresgid=150 setfsuid=151 setfsgid=152
        times=153 setpgid=154 getpgid=155 getsid=156 setsid=157 getgroups=158 setgroups=159 uname=160
        sethostname=161 setdomainname=162 getrlimit=163 setrlimit=164 getrusage=165 umask=166 prctl=167 getcpu=168
        gettimeofday=169 settimeofday=170 getpid=172 getppid=173 getuid=174 geteuid=175 getgid=176 getegid=177
        gettid=178 sysinfo=179 semget=190 semctl=191 semtimedop=192 semop=193 shmget=194 shmctl=195 shmat=196
        shmdt=197 socket=198 socketpair=199 bind=200 listen=201 accept=202 connect=203 getsockname=204
        getpeername=205 sendto=206 recvfrom=207 setsockopt=208 getsockopt=209 shutdown=210 sendmsg=211 recvmsg=212
        readahead=213 brk=214 munmap=215 mremap=216 add_key=217 request_key=218 keyctl=219 clone=220 execve=221
        mmap=222 fadvise64=223 swapon=224 swapoff=225 mprotect=226 msync=227 mlock=228 munlock=229 mlockall=230
        munlockall=231 mincore=232 madvise=233 get_mempolicy=236 rt_tgsigqueueinfo=240 perf_event_open=241
        accept4=242 recvmmsg=243 wait4=260 prlimit64=261 fanotify_init=262 name_to_handle_at=264
        open_by_handle_at=265 syncfs=267 setns=268 sendmmsg=269 process_vm_readv=270 process_vm_writev=271
        kcmp=272 finit_module=273 sched_getattr=275 renameat2=276 seccomp=277 getrandom=278 memfd_create=279
        bpf=280 execveat=281 userfaultfd=282 membarrier=283 mlock2=284 copy_file_range=285 preadv2=286
        pwritev2=287 pkey_mprotect=288 pkey_alloc=289 pkey_free=290 statx=291 rseq=293 kexec_file_load=294
        pidfd_send_signal=424 io_uring_setup=425 io_uring_enter=426 io_uring_register=427 open_tree=428
        move_mount=429 fsopen=430 fsconfig=431 fsmount=432 fspick=433 pidfd_open=434 close_range=436
        pidfd_getfd=438 faccessat2=439 epoll_pwait2=441 mount_setattr=442 landlock_create_ruleset=444
        landlock_add_rule=445 landlock_restrict_self=446""",
}


def numbers(machine: str) -> dict[str, int]:
    return {name: int(number) for name, number in (pair.split("=") for pair in _TABLES[machine].split())}
