"""Sandboxes the current process, without root or a container.

Landlock restricts file access. A seccomp allowlist denies sockets, process creation and access to
other processes. Resource limits bound memory and file sizes. With a GPU, the paths and ioctls in
`datasite.worker.nvidia` are also allowed.
"""

import ctypes
import errno
import fcntl
import functools
import importlib.util
import os
import resource
import signal
import site
import sys
import sysconfig
import termios
import zoneinfo
from collections.abc import Callable
from pathlib import Path
from typing import Any

lazy import py_landlock
lazy import pyseccomp as seccomp
lazy from py_landlock import AccessFs, Landlock

from datasite.worker import nvidia

_SYSTEM_PATHS = """
    /lib /lib64 /usr/lib /usr/lib64 /usr/local/lib /etc/ld.so.cache
    /etc/localtime /dev/urandom /dev/random /dev/zero /proc/cpuinfo /proc/meminfo
    /sys/devices/system/cpu /sys/devices/system/node /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu
"""
# Not all of /proc/self, which also lists the machine's connections and mounts.
_PROC_SELF_FILES = "cgroup maps stat statm status"

_ALLOWED_SYSCALLS = """
    read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek close dup dup2
    dup3 pipe pipe2 sendfile ftruncate fsync fdatasync flock fadvise64 getdents64
    stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat
    getcwd chdir fchdir umask mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2
    brk munmap mremap mprotect madvise msync mbind get_mempolicy membarrier
    futex set_robust_list set_tid_address rseq sched_yield sched_getaffinity getcpu
    sched_getparam sched_getscheduler sched_get_priority_max sched_get_priority_min arch_prctl
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigtimedwait sigaltstack restart_syscall
    alarm setitimer getitimer pause nanosleep clock_nanosleep clock_gettime clock_getres
    gettimeofday time times getrusage poll ppoll select pselect6 eventfd2
    epoll_create1 epoll_ctl epoll_wait epoll_pwait
    getpid getppid gettid getuid geteuid getgid getegid getrandom getrlimit uname sysinfo
    exit exit_group
"""

_THREAD_FLAGS = 0x10000 | 0x400  # CLONE_THREAD, and CLONE_FILES so the daemon sees its files
_MAP_TYPE, _MAP_SHARED, _MAP_PRIVATE, _MAP_ANONYMOUS, _MAP_GROWSDOWN = 0xF, 1, 2, 0x20, 0x100
_PR_SET_NAME, _PR_GET_NAME = 15, 16
_CAPABILITY_VERSION_3 = 0x20080522
_MAX_FILES, _MAX_FILES_WITH_GPU = 256, 1024  # the driver opens dozens per GPU


@functools.cache
def get_unavailable_reason() -> str:
    """Return why this machine cannot confine a job, or an empty string."""
    if sys.platform != "linux":
        return "it needs Linux"

    try:
        py_landlock.get_abi_version()
    except py_landlock.LandlockError as error:
        return f"it needs Linux 5.13 or later with Landlock turned on ({error})"
    try:
        import pyseccomp  # noqa: F401
    except RuntimeError, OSError:
        return "it needs libseccomp; install the system's libseccomp2 or libseccomp package"
    return ""


def get_readable_paths() -> list[Path]:
    """Return the paths that a job may read: installed libraries, time zones and CPU information.

    Excludes `sys.path`, which may contain the owner's working directory or a source checkout.
    """
    paths = [*_SYSTEM_PATHS.split(), sysconfig.get_path("stdlib"), f"{sys.base_prefix}/lib"]
    paths += zoneinfo.TZPATH
    paths += site.getsitepackages() + [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
    for package in ("datasite", "datasite_crypto", "datasite_proto"):
        spec = importlib.util.find_spec(package)
        paths += (spec and spec.submodule_search_locations) or ()
    return [Path(path).resolve() for path in paths if os.path.exists(path)]


def limit_resources(memory_bytes: int, file_bytes: int, with_gpu: bool) -> None:
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: file_bytes}
    if sys.platform == "linux":
        # Not the address space, of which torch and CUDA reserve far more than they use.
        inherited = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        limits |= {resource.RLIMIT_DATA: inherited + memory_bytes}
        limits |= {resource.RLIMIT_NOFILE: _MAX_FILES_WITH_GPU if with_gpu else _MAX_FILES}
        Path("/proc/self/oom_score_adj").write_text("1000")  # the OOM killer's first choice
    for kind, limit in limits.items():
        hard_limit = resource.getrlimit(kind)[1]
        limit = limit if hard_limit == resource.RLIM_INFINITY else min(limit, hard_limit)
        resource.setrlimit(kind, (limit, limit))


def enter_sandbox(scratch: Path, start_gpu: Callable[[], None] | None) -> None:
    """Irreversibly sandbox this process. It must have one thread, as restrictions are per thread.

    `start_gpu` runs between Landlock and the seccomp allowlist: the driver's threads inherit the
    file restrictions, and sockets, which it needs only at startup, are denied before a job runs.
    """
    if len(os.listdir("/proc/self/task")) != 1:
        raise RuntimeError("a thread was started before the worker was confined")
    header, empty_set = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    if ctypes.CDLL(None).capset(header, empty_set):
        raise RuntimeError("cannot drop capabilities")
    syscall_filter = _build_syscall_filter(with_gpu=bool(start_gpu))
    _restrict_files(scratch, with_gpu=bool(start_gpu))
    if start_gpu:
        _refuse_connections()
        start_gpu()
    syscall_filter.load()


def _restrict_files(scratch: Path, with_gpu: bool) -> None:
    rules = Landlock(strict=False)  # seccomp covers whatever an older kernel's Landlock does not
    for path in get_readable_paths():
        list_access = AccessFs.READ_DIR if path.is_dir() else AccessFs(0)
        rules.add_path_rule(path, access=AccessFs.READ_FILE | list_access)
    for path in (Path("/proc/self", name) for name in _PROC_SELF_FILES.split()):
        if path.exists():
            rules.add_path_rule(_pin_inode(path), access=AccessFs.READ_FILE)
    if with_gpu:
        _allow_driver(rules)
    rules.add_path_rule(os.devnull, access=AccessFs.READ_FILE | AccessFs.WRITE_FILE)
    rules.allow_read_write(scratch).add_path_rule(scratch, access=AccessFs.REFER).apply()


def _pin_inode(path: Path) -> Path:
    os.open(path, os.O_PATH)  # never closed, or /proc and /sys may replace the rule's inode
    return path


def _allow_driver(rules: Any) -> None:
    for path in nvidia.list_readable_paths():
        list_access = AccessFs.READ_DIR if path.is_dir() else AccessFs(0)
        rules.add_path_rule(_pin_inode(path), access=AccessFs.READ_FILE | list_access)
    device_access = AccessFs.READ_FILE | AccessFs.WRITE_FILE | AccessFs.IOCTL_DEV
    rules.add_path_rule(*nvidia.list_device_nodes(), access=device_access)
    rules.add_path_rule(_pin_inode(Path("/proc/self/fd")), access=AccessFs.READ_DIR)
    # The driver writes thread names here. Reading would expose the machine's connections.
    task_access = AccessFs.READ_DIR | AccessFs.WRITE_FILE | AccessFs.TRUNCATE
    rules.add_path_rule(_pin_inode(Path("/proc/self/task")), access=task_access)


def _refuse_connections() -> None:
    """Stop the driver connecting to a server such as MPS: the job would inherit the socket."""
    startup_filter = seccomp.SyscallFilter(seccomp.ALLOW)
    startup_filter.add_rule(seccomp.ERRNO(errno.ENOENT), "connect")
    startup_filter.load()


def _build_syscall_filter(with_gpu: bool) -> Any:
    def match_value(argument: int, value: int) -> Any:
        return seccomp.Arg(argument, seccomp.EQ, value)

    def match_bits(argument: int, mask: int, value: int) -> Any:
        return seccomp.Arg(argument, seccomp.MASKED_EQ, mask, value)

    def match_open_flags(flags: int) -> list[Any]:
        # Before Linux 6.2, Landlock lets a file that is opened for reading be truncated.
        write_modes = [match_bits(flags, os.O_ACCMODE, mode) for mode in (os.O_WRONLY, os.O_RDWR)]
        return [match_bits(flags, os.O_TRUNC, 0), *write_modes]

    commands = "F_GETFD F_SETFD F_GETFL F_SETFL F_DUPFD F_DUPFD_CLOEXEC F_GETLK F_SETLK F_SETLKW"
    requests = (termios.TCGETS, termios.TIOCGWINSZ, termios.FIOCLEX, termios.FIONBIO)
    conditional = {
        "open": match_open_flags(1),
        "openat": match_open_flags(2),
        "clone": [match_bits(0, _THREAD_FLAGS, _THREAD_FLAGS)],
        # The memory limit does not count shared anonymous memory, or memory marked as stack.
        "mmap": [
            match_bits(3, _MAP_TYPE | _MAP_GROWSDOWN, _MAP_PRIVATE),
            match_bits(3, _MAP_TYPE | _MAP_ANONYMOUS, _MAP_SHARED),
        ],
        "sched_setaffinity": [match_value(0, 0)],
        "prctl": [match_value(0, _PR_SET_NAME), match_value(0, _PR_GET_NAME)],
        "fcntl": [match_value(1, getattr(fcntl, name)) for name in commands.split()],
        "ioctl": [match_value(1, request) for request in requests],
    }
    allowlist = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))
    if with_gpu:
        allowlist.set_attr(seccomp.Attr.CTL_TSYNC, 1)  # also applies to the driver's threads
        allowlist.add_rule(seccomp.ALLOW, "set_mempolicy")
        conditional["ioctl"] += [match_bits(1, mask, value) for mask, value in nvidia.IOCTLS]
        # Pinned memory is shared and anonymous. The daemon counts it.
        pinned = _MAP_SHARED | _MAP_ANONYMOUS
        conditional["mmap"] += [match_bits(3, _MAP_TYPE | _MAP_ANONYMOUS | _MAP_GROWSDOWN, pinned)]
    for name in _ALLOWED_SYSCALLS.split():
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) != -1:
            allowlist.add_rule(seccomp.ALLOW, name)
    for name, conditions in conditional.items():
        for condition in conditions:
            allowlist.add_rule(seccomp.ALLOW, name, condition)
    # It may only read its own limits.
    allowlist.add_rule(seccomp.ALLOW, "prlimit64", match_value(0, 0), match_value(2, 0))
    # Signals only to itself, and never SIGCONT, which would resume it between rounds.
    is_own_pid = match_value(0, os.getpid())
    for number in set(range(signal.SIGSYS + 1)) - {signal.SIGCONT}:
        allowlist.add_rule(seccomp.ALLOW, "kill", is_own_pid, match_value(1, number))
        allowlist.add_rule(seccomp.ALLOW, "tgkill", is_own_pid, match_value(2, number))
    # seccomp cannot inspect clone3's flags. ENOSYS makes libc fall back to `clone`.
    allowlist.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
    return allowlist
