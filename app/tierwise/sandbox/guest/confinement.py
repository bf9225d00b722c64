"""The resource limits and seccomp filter that a process applies inside bubblewrap."""

import ctypes
import errno
import math
import resource

# Enough to compute, import the standard library and use an open pipe. A process cannot
# start a process or thread, open a socket, signal or trace a process, or raise a limit.
ALLOWED_SYSCALLS = """
    read readv pread64 write writev close lseek fcntl open openat getdents64 getcwd
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat
    brk mmap munmap mremap mprotect madvise futex sched_yield sched_getaffinity getrandom
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall exit exit_group
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times getrusage
    getpid gettid getuid geteuid getgid getegid
"""
_SECCOMP_ALLOW = 0x7FFF0000
# Python uses a fallback when a syscall fails with EACCES, but raises on EPERM.
_SECCOMP_DENY = 0x00050000 | errno.EACCES


class ProcessLimits:
    def __init__(self) -> None:
        self._seccomp = seccomp = ctypes.CDLL("libseccomp.so.2")
        seccomp.seccomp_init.restype = ctypes.c_void_p
        self._filter = ctypes.c_void_p(seccomp.seccomp_init(_SECCOMP_DENY))
        for name in ALLOWED_SYSCALLS.split():
            syscall_number = seccomp.seccomp_syscall_resolve_name(name.encode())
            if syscall_number >= 0:  # some architectures lack some syscalls
                seccomp.seccomp_rule_add_array(
                    self._filter, _SECCOMP_ALLOW, syscall_number, 0, None
                )

    def apply_limits(self, timeout_s: float, memory_mb: int) -> None:
        limits = {
            resource.RLIMIT_AS: memory_mb << 20,
            resource.RLIMIT_CPU: math.ceil(timeout_s) + 1,  # if the proxy's timeout fails
            resource.RLIMIT_NOFILE: 32,
            resource.RLIMIT_CORE: 0,
        }
        for resource_id, limit in limits.items():
            resource.setrlimit(resource_id, (limit, limit))
        if error_code := self._seccomp.seccomp_load(self._filter):
            raise OSError(-error_code, "the kernel refused the system call filter")
