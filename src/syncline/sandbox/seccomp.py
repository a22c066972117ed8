"""Which system calls a program may make. Landlock guards only the contents of files, so this sees to the rest.

What isn't listed is refused: sockets, changes to a file's mode or times, shared memory, tracing, leaving the process
group. The server is asked before a program starts a task, makes a folder or sends a signal.
"""

import ctypes
import errno
import fcntl
import os
import socket
import struct
import termios
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from syncline.sandbox.landlock import system_call

_ALLOW, _ASK, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_AT_MOST, _EQUALS, _MASKED = 3, 4, 7
_SET_FILTER, _NEW_LISTENER, _CONTINUE = 1, 8, 1
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_REQUEST, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_NAMESPACES_OR_PARENT = 0x7E028080  # flags of clone

ASKED = {
    **dict.fromkeys(("clone", "fork", "vfork"), "task"),
    **dict.fromkeys(("mkdir", "mkdirat"), "folder"),
    **dict.fromkeys(("kill", "tkill", "tgkill"), "signal"),
}
_ALLOWED = """
    read write futex mmap munmap mremap mprotect madvise msync brk mbind get_mempolicy membarrier
    readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek sendfile close close_range dup dup2 dup3
    pipe pipe2 eventfd eventfd2 sendto recvfrom recvmsg getsockname getsockopt shutdown
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
    stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents64
    getcwd chdir fchdir umask ftruncate fsync fdatasync fadvise64 flock
    rmdir unlink unlinkat rename renameat renameat2 mkdir mkdirat
    fork vfork execve exit exit_group wait4 waitid kill tkill tgkill
    arch_prctl set_tid_address set_robust_list rseq restart_syscall
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack
    alarm setitimer getitimer pause nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times
    getpid getppid gettid getpgrp getuid geteuid getgid getegid getgroups getresuid getresgid
    getrlimit setrlimit getrusage getrandom getcpu sysinfo uname sched_yield sched_getaffinity
    sched_getparam sched_getscheduler sched_get_priority_min sched_get_priority_max
""".split()  # noqa: SIM905
# Any other fails as if the kernel lacked it, so that a newer C library falls back on an older call.
_FORBIDDEN = "socket setsid setpgid chmod fchmod fchmodat utimensat link linkat symlink symlinkat".split()  # noqa: SIM905

Condition = tuple[int, int, int, int]  # which argument, how it is compared, and with what
Rule = tuple[int, str, list[Condition]]


def _rules() -> Iterable[Rule]:
    yield from ((_ALLOW, name, []) for name in _ALLOWED)
    yield from ((_FAIL | errno.EPERM, name, []) for name in _FORBIDDEN)
    yield _ALLOW, "clone", [(0, _MASKED, _NAMESPACES_OR_PARENT, 0)]
    yield _ALLOW, "prlimit64", [(0, _EQUALS, 0, 0)]  # its own
    yield _ALLOW, "socketpair", [(0, _EQUALS, socket.AF_UNIX, 0), (1, _MASKED, 0xF, socket.SOCK_STREAM)]
    # Before Linux 6.2, Landlock lets a file be truncated by an open that doesn't ask to write.
    for name, flags in (("open", 1), ("openat", 2)):
        yield _ALLOW, name, [(flags, _MASKED, os.O_TRUNC, 0)]
        for mode in (os.O_WRONLY, os.O_RDWR):
            yield _ALLOW, name, [(flags, _MASKED, os.O_ACCMODE, mode)]
    # Not those that have a signal sent to another process.
    yield _ALLOW, "fcntl", [(1, _AT_MOST, fcntl.F_SETLKW, 0)]
    yield _ALLOW, "fcntl", [(1, _EQUALS, fcntl.F_DUPFD_CLOEXEC, 0)]
    for request in (termios.TCGETS, termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.FIONREAD):
        yield _ALLOW, "ioctl", [(1, _EQUALS, request, 0)]


class Question(NamedTuple):
    id: int
    kind: str  # one of ASKED's
    target: int  # of a signal


class Seccomp:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libseccomp.so.2")
        except OSError:
            raise OSError("it needs the system's libseccomp, the package libseccomp2 or libseccomp") from None
        self._library.seccomp_init.restype = ctypes.c_void_p
        self._seccomp = self._number("seccomp")
        self._kinds = {self._number(name): kind for name, kind in ASKED.items()}
        self._asking = self._compile(_ALLOW, [(_ASK, name, []) for name in ASKED])
        self._refusing = self._compile(_FAIL | errno.ENOSYS, _rules())

    def enter(self, server: socket.socket) -> None:
        """For good, as with Landlock. The server is sent the descriptor on which it will be asked."""
        socket.send_fds(server, [b"\0"], [self._load(self._asking, _NEW_LISTENER)])
        self._load(self._refusing, 0)

    def question(self, listener: int) -> Question | None:
        """None if the call was interrupted meanwhile."""
        with suppress(FileNotFoundError):
            number, _, _, call, _, _, first, *_ = _REQUEST.unpack(
                fcntl.ioctl(listener, _RECEIVE, bytes(_REQUEST.size))
            )
            return Question(number, self._kinds[call], ctypes.c_int32(first).value)
        return None

    def answer(self, listener: int, question: Question, is_allowed: bool) -> None:
        error, flags = (0, _CONTINUE) if is_allowed else (-errno.ESRCH, 0)
        with suppress(FileNotFoundError):
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(question.id, 0, error, flags))

    def _number(self, name: str) -> int:
        """Negative if this processor has no such call."""
        return self._library.seccomp_syscall_resolve_name(name.encode())

    def _compile(self, default: int, rules: Iterable[Rule]) -> bytes:
        library = self._library
        context = ctypes.c_void_p(library.seccomp_init(ctypes.c_uint32(default)))
        for action, name, conditions in rules:
            packed = b"".join(struct.pack("IIQQ", *each) for each in conditions)
            if (number := self._number(name)) >= 0 and library.seccomp_rule_add_array(
                context, ctypes.c_uint32(action), number, len(conditions), packed
            ):
                raise OSError(f"it needs libseccomp 2.5 or later, and this one refused a rule for {name}")
        with open(os.memfd_create("filter"), "rb") as file:
            library.seccomp_export_bpf(context, file.fileno())
            library.seccomp_release(context)
            file.seek(0)
            return file.read()

    def _load(self, program: bytes, flags: int) -> int:
        held = ctypes.create_string_buffer(program)
        described = struct.pack("HP", len(program) // 8, ctypes.addressof(held))
        return system_call(self._seccomp, _SET_FILTER, flags, described)
