//! The system calls that `RuntimeDefault` allows whatever their arguments.
//!
//! Left out for every container: key rings, `io_uring`, `userfaultfd`, `kexec`, swap, `pivot_root`, moving pages between
//! NUMA nodes, and obsolete calls. They reach state that no namespace confines, or are a common way into the kernel.
//!
//! An architecture has those of the names that it knows.

/// The newest call that this table has judged.
pub(super) const NEWEST: syscalls::Sysno = syscalls::Sysno::mseal;

pub(super) const COMMON: &str = "accept accept4 adjtimex bind brk cachestat capget capset chdir clock_adjtime \
    clock_getres clock_gettime clock_nanosleep close close_range connect copy_file_range dup dup3 epoll_create1 \
    epoll_ctl epoll_pwait epoll_pwait2 eventfd2 execve execveat exit exit_group faccessat faccessat2 fadvise64 \
    fallocate fanotify_mark fchdir fchmod fchmodat fchmodat2 fchown fchownat fcntl fdatasync fgetxattr \
    flistxattr flock fremovexattr fsetxattr fstat fstatfs fsync ftruncate futex futex_requeue futex_wait \
    futex_waitv futex_wake get_robust_list getcpu getcwd getdents64 getegid geteuid getgid getgroups getitimer \
    getpeername getpgid getpid getppid getpriority getrandom getresgid getresuid getrlimit getrusage getsid \
    getsockname getsockopt gettid gettimeofday getuid getxattr inotify_add_watch inotify_init1 inotify_rm_watch \
    io_cancel io_destroy io_getevents io_pgetevents io_setup io_submit ioctl ioprio_get ioprio_set kill \
    landlock_add_rule landlock_create_ruleset landlock_restrict_self lgetxattr linkat listen listmount listxattr \
    llistxattr lremovexattr lseek lsetxattr madvise map_shadow_stack membarrier memfd_create memfd_secret \
    mincore mkdirat mknodat mlock mlock2 mlockall mmap mprotect mq_getsetattr mq_notify mq_open mq_timedreceive \
    mq_timedsend mq_unlink mremap mseal msgctl msgget msgrcv msgsnd msync munlock munlockall munmap \
    name_to_handle_at nanosleep newfstatat openat openat2 pidfd_open pidfd_send_signal pipe2 pkey_alloc \
    pkey_free pkey_mprotect ppoll prctl pread64 preadv preadv2 prlimit64 process_mrelease process_vm_readv \
    process_vm_writev pselect6 ptrace pwrite64 pwritev pwritev2 read readahead readlinkat readv recvfrom \
    recvmmsg recvmsg remap_file_pages removexattr renameat renameat2 restart_syscall rseq rt_sigaction \
    rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo \
    sched_get_priority_max sched_get_priority_min sched_getaffinity sched_getattr sched_getparam \
    sched_getscheduler sched_rr_get_interval sched_setaffinity sched_setattr sched_setparam sched_setscheduler \
    sched_yield seccomp semctl semget semop semtimedop sendfile sendmmsg sendmsg sendto set_robust_list \
    set_tid_address setfsgid setfsuid setgid setgroups setitimer setpgid setpriority setregid setresgid \
    setresuid setreuid setrlimit setsid setsockopt setuid setxattr shmat shmctl shmdt shmget shutdown \
    sigaltstack signalfd4 socketpair splice statfs statmount statx symlinkat sync sync_file_range syncfs sysinfo \
    tee tgkill timer_create timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create \
    timerfd_gettime timerfd_settime times tkill truncate umask uname unlinkat utimensat vmsplice wait4 waitid \
    write writev";

/// What `newfstatat` is called on other architectures, such as aarch64.
pub(super) const OTHER_NAMES: &str = "fstatat";

/// Older forms that newer architectures never had.
pub(super) const OLDER: &str = "access alarm arch_prctl chmod chown creat dup2 epoll_create epoll_wait \
    eventfd fork futimesat get_thread_area getdents getpgrp inotify_init lchown link lstat mkdir mknod \
    modify_ldt open pause pipe poll readlink rename rmdir select set_thread_area signalfd stat symlink time \
    unlink utime utimes vfork";

/// The forms of 32-bit x86. No filter sees the arguments of `socketcall`, which its C library needs for any socket.
pub(super) const OF_32_BITS: &str = "_llseek _newselect chown32 clock_adjtime64 clock_getres_time64 \
    clock_gettime64 clock_nanosleep_time64 fadvise64_64 fchown32 fcntl64 fstat64 fstatat64 fstatfs64 ftruncate64 \
    futex_time64 getegid32 geteuid32 getgid32 getgroups32 getresgid32 getresuid32 getuid32 io_pgetevents_time64 \
    ipc lchown32 lstat64 mmap2 mq_timedreceive_time64 mq_timedsend_time64 ppoll_time64 pselect6_time64 \
    recvmmsg_time64 rt_sigtimedwait_time64 sched_rr_get_interval_time64 semtimedop_time64 sendfile64 setfsgid32 \
    setfsuid32 setgid32 setgroups32 setregid32 setresgid32 setresuid32 setreuid32 setuid32 sigaction sigprocmask \
    sigreturn socketcall stat64 statfs64 timer_gettime64 timer_settime64 timerfd_gettime64 timerfd_settime64 \
    truncate64 ugetrlimit utimensat_time64 waitpid";

/// What a capability adds.
pub(super) const BY_CAPABILITY: &[(&str, &str)] = &[
    ("BPF", "bpf"),
    ("DAC_READ_SEARCH", "open_by_handle_at"),
    ("PERFMON", "perf_event_open"),
    ("SYSLOG", "syslog"),
    (
        "SYS_ADMIN",
        "bpf clone clone3 fanotify_init fsconfig fsmount fsopen fspick lookup_dcookie \
        lsm_get_self_attr lsm_list_modules lsm_set_self_attr mount mount_setattr move_mount open_tree \
        perf_event_open quotactl quotactl_fd setdomainname sethostname setns syslog umount2 unshare",
    ),
    ("SYS_BOOT", "reboot"),
    ("SYS_CHROOT", "chroot"),
    ("SYS_MODULE", "delete_module finit_module init_module"),
    ("SYS_NICE", "get_mempolicy mbind set_mempolicy set_mempolicy_home_node"),
    ("SYS_PACCT", "acct"),
    ("SYS_PTRACE", "kcmp pidfd_getfd process_madvise"),
    ("SYS_TIME", "clock_settime clock_settime64 settimeofday"),
    ("SYS_TTY_CONFIG", "vhangup"),
    ("SYS_RAWIO", "ioperm iopl"),
];
