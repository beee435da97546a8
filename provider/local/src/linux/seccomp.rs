//! The `RuntimeDefault` seccomp profile, as a BPF program.
//!
//! Capabilities are the container's bounding set, named with or without `CAP_`. Only the machine's own architecture is
//! allowed, so a 32-bit program is killed at its first system call.

mod table;

use std::collections::BTreeMap;

use outrigger_contract::{Error, Result};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    sock_filter,
};

use table::Call;

const NEW_NAMESPACES: i32 = libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWUTS;
/// Plain Linux and its 32-bit form, each also with a 2.6 version number, and the query. None weakens address layout.
const PERSONALITIES: [u64; 5] = [0, 0x8, 0x2_0000, 0x2_0008, 0xffff_ffff];

/// What a call's first argument must be.
#[derive(Clone, Copy)]
enum Argument {
    Is(u64),
    IsNot(u64),
    HasNoneOf(u64),
}

struct Profile {
    /// Allowed whatever their arguments.
    plain: Vec<Call>,
    /// Allowed if any of the entries for the call holds.
    guarded: Vec<(Call, Argument)>,
    /// `clone3` keeps its flags in memory, where no filter sees them. On `ENOSYS` the C library falls back to `clone`.
    hides_clone3: bool,
}

impl Profile {
    fn new(capabilities: &[impl AsRef<str>]) -> Self {
        let has = |name| capabilities.iter().any(|held| held.as_ref().trim_start_matches("CAP_") == name);
        let granted = table::BY_CAPABILITY.iter().filter(|(name, _)| has(*name)).flat_map(|(_, calls)| *calls);
        let plain = table::COMMON.iter().chain(table::OF_ARCHITECTURE).chain(granted).copied().collect();
        let mut guarded = PERSONALITIES.map(|value| (table::PERSONALITY, Argument::Is(value))).to_vec();
        // A vsock reaches the hypervisor from any network namespace.
        guarded.push((table::SOCKET, Argument::IsNot(libc::AF_VSOCK as u64)));
        let confined = !has("SYS_ADMIN");
        guarded.extend(confined.then_some((table::CLONE, Argument::HasNoneOf(NEW_NAMESPACES as u64))));
        Self { plain, guarded, hides_clone3: confined }
    }

    fn compile(&self) -> Result<BpfProgram, seccompiler::BackendError> {
        let mut rules: BTreeMap<_, _> = self.plain.iter().map(|call| (*call as i64, Vec::new())).collect();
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
        Ok([self.absent_calls(), filter.try_into()?].concat())
    }

    /// Answers `ENOSYS` for calls newer than the table, as runc does, so that programs fall back to older ones.
    /// Written out because a seccompiler filter has only one way to refuse.
    fn absent_calls(&self) -> BpfProgram {
        let instruction = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
        let absent_if = |comparison: u32, call: Call| {
            [
                instruction(libc::BPF_JMP | comparison | libc::BPF_K, call as u32, 1),
                instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0),
            ]
        };
        let mut program = vec![instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
        program.extend(absent_if(libc::BPF_JGT, table::NEWEST));
        if self.hides_clone3 {
            program.extend(absent_if(libc::BPF_JEQ, table::CLONE3));
        }
        program
    }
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
    fn errno(capabilities: &[&str], number: usize, first: i64) -> i32 {
        let program = bpf(capabilities).unwrap();
        let confined = std::thread::spawn(move || {
            seccompiler::apply_filter(&program).unwrap();
            // SAFETY: no argument is a pointer that the kernel would write through.
            let result = unsafe { libc::syscall(number as i64, first, -1i64, 0i64, 0i64, 0i64) };
            if result < 0 { std::io::Error::last_os_error().raw_os_error().unwrap() } else { 0 }
        });
        confined.join().unwrap()
    }

    #[test]
    fn the_kernel_applies_the_program() {
        let invalid_clone = libc::CLONE_THREAD as i64;
        for (number, first, expected) in [
            (nc::SYS_GETPID, 0, 0),
            (nc::SYS_UNSHARE, 0, libc::EPERM),
            (nc::SYS_KEYCTL, -1, libc::EPERM),
            (nc::SYS_PERSONALITY, 0xffff_ffff, 0),
            (nc::SYS_PERSONALITY, libc::ADDR_NO_RANDOMIZE as i64, libc::EPERM),
            (nc::SYS_SOCKET, libc::AF_UNIX as i64, libc::EINVAL),
            (nc::SYS_SOCKET, libc::AF_VSOCK as i64, libc::EPERM),
            (nc::SYS_SOCKET, 1 << 32 | libc::AF_VSOCK as i64, libc::EPERM),
            (nc::SYS_CLONE, invalid_clone, libc::EINVAL),
            (nc::SYS_CLONE, invalid_clone | libc::CLONE_NEWUSER as i64, libc::EPERM),
            (nc::SYS_CLONE3, 0, libc::ENOSYS),
            (table::NEWEST + 1, -1, libc::ENOSYS),
        ] {
            assert_eq!(errno(&["CAP_CHOWN"], number, first), expected, "call {number}({first:#x})");
        }
    }

    #[test]
    fn a_capability_opens_its_own_calls_only() {
        assert_eq!(errno(&["CAP_SYS_ADMIN"], nc::SYS_UNSHARE, 0), 0);
        assert_eq!(errno(&["SYS_ADMIN"], nc::SYS_CHROOT, 0), libc::EPERM);
        assert_eq!(errno(&["SYS_CHROOT"], nc::SYS_CHROOT, 0), libc::EFAULT);
    }
}
