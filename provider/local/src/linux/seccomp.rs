//! The `RuntimeDefault` seccomp profile, as a BPF program.
//!
//! Capabilities are the container's bounding set, named with or without `CAP_`. On x86-64, 32-bit programs get the
//! same rules. A program of any other architecture is killed at its first system call.

mod oci_profile;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::offset_of;

use outrigger_contract::{Error, Result};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    sock_filter,
};
use syscalls::{Sysno, x86};

pub(crate) use self::oci_profile::compile_profile;

const NEW_NAMESPACES: i32 = libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWUTS;
/// Plain Linux and its 32-bit form, each also with a 2.6 version number, and the query. None weakens address layout.
const PERSONALITIES: [u64; 5] = [0, 0x8, 0x2_0000, 0x2_0008, 0xffff_ffff];

const AUDIT_ARCH_I386: u32 = 0x4000_0003;

/// What a call's first argument must be.
#[derive(Clone, Copy)]
enum Argument {
    Is(u64),
    IsNot(u64),
    HasNoneOf(u64),
}

struct Profile {
    /// Allowed whatever their arguments.
    plain: Vec<&'static str>,
    /// Allowed if any of the entries for the call holds.
    guarded: Vec<(Sysno, Argument)>,
    /// `clone3` keeps its flags in memory, where no filter sees them. On `ENOSYS` the C library falls back to `clone`.
    hides_clone3: bool,
}

impl Profile {
    fn new(capabilities: &[impl AsRef<str>]) -> Self {
        let has = |name| capabilities.iter().any(|held| held.as_ref().trim_start_matches("CAP_") == name);
        let granted = table::BY_CAPABILITY.iter().filter(|(name, _)| has(*name)).map(|(_, calls)| *calls);
        let lists = [table::COMMON, table::OTHER_NAMES, table::OLDER, table::OF_32_BITS].into_iter().chain(granted);
        let plain = lists.flat_map(str::split_whitespace).collect();
        let mut guarded = PERSONALITIES.map(|value| (Sysno::personality, Argument::Is(value))).to_vec();
        // A vsock reaches the hypervisor from any network namespace.
        guarded.push((Sysno::socket, Argument::IsNot(libc::AF_VSOCK as u64)));
        let confined = !has("SYS_ADMIN");
        guarded.extend(confined.then_some((Sysno::clone, Argument::HasNoneOf(NEW_NAMESPACES as u64))));
        Self { plain, guarded, hides_clone3: confined }
    }

    fn compile(&self) -> Result<BpfProgram, seccompiler::BackendError> {
        let mut rules: BTreeMap<_, _> =
            self.plain.iter().filter_map(|name| Some((name.parse::<Sysno>().ok()? as i64, Vec::new()))).collect();
        for (call, argument) in &self.guarded {
            let (operator, value) = match *argument {
                Argument::Is(value) => (SeccompCmpOp::Eq, value),
                Argument::IsNot(value) => (SeccompCmpOp::Ne, value),
                Argument::HasNoneOf(bits) => (SeccompCmpOp::MaskedEq(bits), 0),
            };
            // The kernel ignores the upper half of these arguments, so the filter must too.
            let condition = SeccompCondition::new(0, SeccompCmpArgLen::Dword, operator, value)?;
            rules.entry(*call as i64).or_default().push(SeccompRule::new(vec![condition])?);
        }
        let refuse = SeccompAction::Errno(libc::EPERM as u32);
        let filter = SeccompFilter::new(rules, refuse, SeccompAction::Allow, std::env::consts::ARCH.try_into()?)?;
        let of_32_bits = if cfg!(target_arch = "x86_64") { self.calls_of_32_bits() } else { Vec::new() };
        Ok([self.absent_calls(), of_32_bits, filter.try_into()?].concat())
    }

    /// Judges a call of a 32-bit x86 program, and passes any other on. seccompiler knows no such architecture.
    fn calls_of_32_bits(&self) -> BpfProgram {
        let allow = statement(libc::BPF_RET, libc::SECCOMP_RET_ALLOW);
        let numbers: BTreeSet<_> =
            self.plain.iter().filter_map(|name| name.parse::<x86::Sysno>().ok()).map(|it| it as u32).collect();
        let mut rules = vec![load(offset_of!(libc::seccomp_data, nr))];
        for run in Vec::from_iter(numbers).chunk_by(|number, next| number + 1 == *next) {
            rules.extend([
                jump(libc::BPF_JGE, run[0], 0, 2),
                jump(libc::BPF_JGT, run[run.len() - 1], 1, 0),
                allow.clone(),
            ]);
        }
        for (call, argument) in &self.guarded {
            let Ok(number) = call.name().parse::<x86::Sysno>() else { continue };
            let unless_refused = match *argument {
                Argument::Is(value) => jump(libc::BPF_JEQ, value as u32, 0, 1),
                Argument::IsNot(value) => jump(libc::BPF_JEQ, value as u32, 1, 0),
                Argument::HasNoneOf(bits) => jump(libc::BPF_JSET, bits as u32, 1, 0),
            };
            let first_argument = load(offset_of!(libc::seccomp_data, args));
            rules.extend([load(offset_of!(libc::seccomp_data, nr)), jump(libc::BPF_JEQ, number as u32, 0, 3)]);
            rules.extend([first_argument, unless_refused, allow.clone()]);
        }
        rules.push(statement(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32));
        let skip = statement(libc::BPF_JMP | libc::BPF_JA, rules.len() as u32);
        [vec![load(offset_of!(libc::seccomp_data, arch)), jump(libc::BPF_JEQ, AUDIT_ARCH_I386, 1, 0), skip], rules]
            .concat()
    }

    /// Answers `ENOSYS` for calls newer than the table, as runc does, so that programs fall back to older ones.
    /// Written out because a seccompiler filter has only one way to refuse.
    fn absent_calls(&self) -> BpfProgram {
        let absent_if = |comparison: u32, call: Sysno| {
            [
                jump(comparison, call as u32, 0, 1),
                statement(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
            ]
        };
        let mut program = vec![load(offset_of!(libc::seccomp_data, nr))];
        program.extend(absent_if(libc::BPF_JGT, table::NEWEST));
        if self.hides_clone3 {
            program.extend(absent_if(libc::BPF_JEQ, Sysno::clone3));
        }
        program
    }
}

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: usize) -> sock_filter {
    statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32)
}

/// Skips `jt` instructions if the comparison holds, and `jf` if not.
fn jump(comparison: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { jt, jf, ..statement(libc::BPF_JMP | comparison, k) }
}

/// The profile as one program for `seccomp(2)`.
pub(crate) fn bpf(capabilities: &[impl AsRef<str>]) -> Result<BpfProgram> {
    Profile::new(capabilities).compile().map_err(unbuildable)
}

fn unbuildable(cause: impl std::fmt::Display) -> Error {
    Error::rejected(format!("seccomp profile RuntimeDefault cannot be built on this machine: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes the call on a thread of its own under the profile. The arguments are such that the kernel does nothing.
    #[allow(unsafe_code)]
    fn errno(capabilities: &[&str], number: i64, first: i64) -> i32 {
        let program = bpf(capabilities).unwrap();
        let confined = std::thread::spawn(move || {
            seccompiler::apply_filter(&program).unwrap();
            // SAFETY: no argument is a pointer that the kernel would write through.
            let result = unsafe { libc::syscall(number, first, -1i64, 0i64, 0i64, 0i64) };
            if result < 0 { std::io::Error::last_os_error().raw_os_error().unwrap() } else { 0 }
        });
        confined.join().unwrap()
    }

    #[test]
    fn the_kernel_applies_the_program() {
        let invalid_clone = libc::CLONE_THREAD as i64;
        for (number, first, expected) in [
            (libc::SYS_getpid, 0, 0),
            (libc::SYS_unshare, 0, libc::EPERM),
            (libc::SYS_keyctl, -1, libc::EPERM),
            (libc::SYS_personality, 0xffff_ffff, 0),
            (libc::SYS_personality, libc::ADDR_NO_RANDOMIZE as i64, libc::EPERM),
            (libc::SYS_socket, libc::AF_UNIX as i64, libc::EINVAL),
            (libc::SYS_socket, libc::AF_VSOCK as i64, libc::EPERM),
            (libc::SYS_socket, 1 << 32 | libc::AF_VSOCK as i64, libc::EPERM),
            (libc::SYS_clone, invalid_clone, libc::EINVAL),
            (libc::SYS_clone, invalid_clone | libc::CLONE_NEWUSER as i64, libc::EPERM),
            (libc::SYS_clone3, 0, libc::ENOSYS),
            (table::NEWEST as i64 + 1, -1, libc::ENOSYS),
        ] {
            assert_eq!(errno(&["CAP_CHOWN"], number, first), expected, "call {number}({first:#x})");
        }
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn every_name_is_a_call() {
        let every = Profile::new(&Vec::from_iter(table::BY_CAPABILITY.iter().map(|(name, _)| name)));
        let is_unknown = |name: &&str| name.parse::<Sysno>().is_err() && name.parse::<x86::Sysno>().is_err();
        assert_eq!(Vec::from_iter(every.plain.into_iter().filter(is_unknown)), [table::OTHER_NAMES]);
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    #[allow(unsafe_code)]
    fn a_call_of_32_bits_meets_the_same_rules() {
        let errno = |call: x86::Sysno, first: i32| {
            let confined = std::thread::spawn(move || {
                seccompiler::apply_filter(&bpf(&["CHOWN"]).unwrap()).unwrap();
                let mut result = call as i32;
                // SAFETY: no argument is a pointer that the kernel would write through, and rbx is put back.
                unsafe {
                    std::arch::asm!("xchg rbx, {first}", "int 0x80", "xchg rbx, {first}", first = inout(reg) i64::from(first) => _,
                        inout("eax") result, in("ecx") -1, out("r8") _, out("r9") _, out("r10") _, out("r11") _);
                }
                (-result).max(0)
            });
            confined.join().unwrap()
        };
        for (call, first, expected) in [
            (x86::Sysno::getuid32, 0, 0),
            (x86::Sysno::unshare, 0, libc::EPERM),
            (x86::Sysno::keyctl, -1, libc::EPERM),
            (x86::Sysno::personality, -1, 0),
            (x86::Sysno::personality, libc::ADDR_NO_RANDOMIZE, libc::EPERM),
            (x86::Sysno::socket, libc::AF_UNIX, libc::EINVAL),
            (x86::Sysno::socket, libc::AF_VSOCK, libc::EPERM),
            (x86::Sysno::clone, libc::CLONE_THREAD, libc::EINVAL),
            (x86::Sysno::clone, libc::CLONE_THREAD | libc::CLONE_NEWUSER, libc::EPERM),
        ] {
            assert_eq!(errno(call, first), expected, "{call}({first:#x})");
        }
    }

    #[test]
    fn a_capability_opens_its_own_calls_only() {
        assert_eq!(errno(&["CAP_SYS_ADMIN"], libc::SYS_unshare, 0), 0);
        assert_eq!(errno(&["SYS_ADMIN"], libc::SYS_chroot, 0), libc::EPERM);
        assert_eq!(errno(&["SYS_CHROOT"], libc::SYS_chroot, 0), libc::EFAULT);
    }
}
