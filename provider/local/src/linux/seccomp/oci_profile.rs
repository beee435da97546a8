//! A seccomp profile in the OCI's format, as a BPF program that decides as runc's does.
//!
//! seccompiler cannot do this: a filter of its has one action, and no second architecture.

use std::io;
use std::mem::offset_of;

use libc::{BPF_JEQ, BPF_JGE, BPF_JGT, BPF_RET, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS, seccomp_data};
use oci_spec::runtime::{Arch, LinuxSeccomp, LinuxSeccompAction, LinuxSeccompArg, LinuxSeccompOperator};
use seccompiler::{BpfProgram, sock_filter};
use syscalls::{Sysno, x86};

use super::{AUDIT_ARCH_I386, jump, load, statement};

/// Marks the calls of the x32 interface, which would else pass a profile that lists what it forbids.
const X32_BIT: u32 = 0x4000_0000;
const ARGUMENTS: usize = 6;
/// On 32-bit x86 these calls are also made through `socketcall` or `ipc`, with their place here as the first argument.
const MULTIPLEXED: [(&str, &str); 2] = [
    (
        "socketcall",
        "- socket bind connect listen accept getsockname getpeername socketpair send recv sendto recvfrom shutdown \
         setsockopt getsockopt sendmsg recvmsg accept4 recvmmsg sendmmsg",
    ),
    (
        "ipc",
        "- semop semget semctl semtimedop - - - - - - msgsnd msgrcv msgget msgctl - - - - - - shmat shmdt shmget shmctl",
    ),
];

/// Calls that the profile names and this architecture lacks are left out. A program of an architecture that the profile
/// does not list is killed.
pub(crate) fn compile_profile(profile: &LinuxSeccomp) -> io::Result<BpfProgram> {
    let own = match std::env::consts::ARCH {
        "x86_64" => 0xc000_003e,
        "aarch64" => 0xc000_00b7,
        other => return Err(io::Error::other(format!("profiles are not supported on {other}"))),
    };
    let mut program = of_architecture(profile, own, own_number)?;
    if cfg!(target_arch = "x86_64") && profile.architectures().iter().flatten().any(|it| *it == Arch::ScmpArchX86) {
        program.extend(of_architecture(
            profile,
            AUDIT_ARCH_I386,
            |name| Some(name.parse::<x86::Sysno>().ok()? as u32),
        )?);
    }
    program.push(statement(BPF_RET, SECCOMP_RET_KILL_PROCESS));
    if program.len() > libc::BPF_MAXINSNS as usize {
        return Err(io::Error::other("it has more rules than the kernel takes in one filter"));
    }
    Ok(program)
}

fn own_number(name: &str) -> Option<u32> {
    let other_name = if name == "newfstatat" { super::table::OTHER_NAMES } else { name };
    Some(name.parse::<Sysno>().or_else(|_| other_name.parse()).ok()? as u32)
}

/// The rules that give `name` its `outcome` where it is made through another call, whose arguments no filter can see.
fn multiplexed(name: &str, outcome: &sock_filter, number: fn(&str) -> Option<u32>) -> Option<Vec<sock_filter>> {
    let (call, place) = MULTIPLEXED.iter().find_map(|(call, names)| {
        Some((number(call)?, names.split(' ').position(|listed| listed == name && listed != "-")?))
    })?;
    // The upper bits of `ipc`'s argument are a version.
    let first = [load(offset_of!(seccomp_data, args)), statement(libc::BPF_ALU | libc::BPF_AND, 0xffff)];
    let rest = [jump(BPF_JEQ, place as u32, 0, 1), outcome.clone(), load(offset_of!(seccomp_data, nr))];
    Some([jump(BPF_JEQ, call, 0, 4)].into_iter().chain(first).chain(rest).collect())
}

fn of_architecture(profile: &LinuxSeccomp, arch: u32, number: fn(&str) -> Option<u32>) -> io::Result<BpfProgram> {
    let (load_call, default) =
        (load(offset_of!(seccomp_data, nr)), action(profile.default_action(), profile.default_errno_ret())?);
    // A tracer skips a call by making its number -1.
    let mut rules = vec![load_call.clone(), jump(BPF_JEQ, u32::MAX, 2, 0), jump(BPF_JGE, X32_BIT, 0, 1)];
    rules.push(statement(BPF_RET, SECCOMP_RET_KILL_PROCESS));
    let (mut conditional, mut newest) = (Vec::new(), 0);
    for entry in profile.syscalls().iter().flatten() {
        let outcome = statement(BPF_RET, action(entry.action(), entry.errno_ret())?);
        let arguments = entry.args().as_deref().unwrap_or_default();
        if arguments.len() > 4 * ARGUMENTS || arguments.iter().any(|it| it.index() >= ARGUMENTS) {
            return Err(io::Error::other("a rule has too many conditions, or one on an argument after the sixth"));
        }
        // All conditions must hold, unless two are on one argument: then any one is enough.
        let repeats =
            |(at, it): (usize, &LinuxSeccompArg)| arguments[..at].iter().any(|other| other.index() == it.index());
        let together = if arguments.iter().enumerate().any(repeats) { 1 } else { ARGUMENTS };
        conditional.extend(entry.names().iter().filter_map(|name| multiplexed(name, &outcome, number)).flatten());
        for call in entry.names().iter().filter_map(|name| number(name)) {
            newest = newest.max(call);
            if arguments.is_empty() {
                rules.extend([jump(BPF_JEQ, call, 0, 1), outcome.clone()]);
            }
            for conditions in arguments.chunks(together) {
                let body = conditions
                    .iter()
                    .fold(vec![outcome.clone()], |rest, it| [condition(it, arch, rest.len()), rest].concat());
                conditional.extend(
                    [jump(BPF_JEQ, call, 0, body.len() as u8)].into_iter().chain(body).chain([load_call.clone()]),
                );
            }
        }
    }
    rules.extend(conditional);
    // So that a program falls back to an older call, where the profile is older than the kernel.
    if ![libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_LOG, libc::SECCOMP_RET_TRACE]
        .contains(&(default & libc::SECCOMP_RET_ACTION_FULL))
    {
        rules.extend([jump(BPF_JGT, newest, 0, 1), statement(BPF_RET, SECCOMP_RET_ERRNO | libc::ENOSYS as u32)]);
    }
    rules.push(statement(BPF_RET, default));
    let skip = statement(libc::BPF_JMP | libc::BPF_JA, rules.len() as u32);
    Ok([vec![load(offset_of!(seccomp_data, arch)), jump(BPF_JEQ, arch, 1, 0), skip], rules].concat())
}

fn action(action: LinuxSeccompAction, errno: Option<u32>) -> io::Result<u32> {
    let errno = errno.unwrap_or(libc::EPERM as u32) & libc::SECCOMP_RET_DATA;
    Ok(match action {
        LinuxSeccompAction::ScmpActKill | LinuxSeccompAction::ScmpActKillThread => libc::SECCOMP_RET_KILL_THREAD,
        LinuxSeccompAction::ScmpActKillProcess => SECCOMP_RET_KILL_PROCESS,
        LinuxSeccompAction::ScmpActTrap => libc::SECCOMP_RET_TRAP,
        LinuxSeccompAction::ScmpActErrno => SECCOMP_RET_ERRNO | errno,
        LinuxSeccompAction::ScmpActTrace => libc::SECCOMP_RET_TRACE | errno,
        LinuxSeccompAction::ScmpActLog => libc::SECCOMP_RET_LOG,
        LinuxSeccompAction::ScmpActAllow => libc::SECCOMP_RET_ALLOW,
        LinuxSeccompAction::ScmpActNotify => return Err(io::Error::other("SCMP_ACT_NOTIFY is not supported")),
    })
}

/// Goes on if the condition holds, and else skips the `rest` of its rule. BPF compares 32 bits at a time.
fn condition(argument: &LinuxSeccompArg, arch: u32, rest: usize) -> Vec<sock_filter> {
    use LinuxSeccompOperator::{ScmpCmpEq, ScmpCmpGe, ScmpCmpGt, ScmpCmpLe, ScmpCmpLt, ScmpCmpMaskedEq, ScmpCmpNe};
    let halves = |value: u64| (if arch == AUDIT_ARCH_I386 { 0 } else { (value >> 32) as u32 }, value as u32);
    let offset = offset_of!(seccomp_data, args) + argument.index() * size_of::<u64>();
    // For a 32-bit call a filter sees the whole register, but the kernel uses only its lower half.
    let zero = statement(libc::BPF_LD | libc::BPF_IMM, 0);
    let load_high = if arch == AUDIT_ARCH_I386 { zero } else { load(offset + size_of::<u32>()) };
    let (load_low, (high, low)) = (load(offset), halves(argument.value()));
    // How far the last instruction jumps if its comparison holds, and if not.
    let (yes, no) =
        if matches!(argument.op(), ScmpCmpNe | ScmpCmpLt | ScmpCmpLe) { (rest as u8, 0) } else { (0, rest as u8) };
    let and = |mask| statement(libc::BPF_ALU | libc::BPF_AND, mask);
    let last = match argument.op() {
        ScmpCmpEq | ScmpCmpNe => {
            return vec![load_high, jump(BPF_JEQ, high, 0, no + 2), load_low, jump(BPF_JEQ, low, yes, no)];
        }
        ScmpCmpMaskedEq => {
            let wanted = halves(argument.value_two().unwrap_or_default() & argument.value());
            return vec![
                load_high,
                and(high),
                jump(BPF_JEQ, wanted.0, 0, no + 3),
                load_low,
                and(low),
                jump(BPF_JEQ, wanted.1, yes, no),
            ];
        }
        ScmpCmpGt | ScmpCmpLe => BPF_JGT,
        ScmpCmpGe | ScmpCmpLt => BPF_JGE,
    };
    vec![load_high, jump(BPF_JGT, high, yes + 3, 0), jump(BPF_JEQ, high, 0, no + 2), load_low, jump(last, low, yes, no)]
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The error of each `getppid` with these two arguments, which it ignores, on a thread under the profile.
    #[allow(unsafe_code)]
    fn errors(entries: Value, calls: Vec<[u64; 2]>) -> Vec<i32> {
        let profile =
            json!({"defaultAction": "SCMP_ACT_ALLOW", "architectures": ["SCMP_ARCH_X86"], "syscalls": entries});
        let program = compile_profile(&serde_json::from_value(profile).unwrap()).unwrap();
        let confined = std::thread::spawn(move || {
            seccompiler::apply_filter(&program).unwrap();
            let error = |[first, second]: [u64; 2]| {
                // SAFETY: the call takes no argument.
                let result = unsafe { libc::syscall(libc::SYS_getppid, first, second) };
                if result < 0 { io::Error::last_os_error().raw_os_error().unwrap() } else { 0 }
            };
            calls.into_iter().map(error).collect()
        });
        confined.join().unwrap()
    }

    fn entry(errno: i32, arguments: Value) -> Value {
        json!({"names": ["no_such_call", "getppid"], "action": "SCMP_ACT_ERRNO", "errnoRet": errno, "args": arguments})
    }

    #[test]
    fn every_operator_compares_all_64_bits() {
        const VALUE: u64 = 5 << 32 | 5;
        let values = Vec::from_iter([4, 5, 6, 7].into_iter().flat_map(|high| [4, 5, 6, 7].map(|low| high << 32 | low)));
        type Matches = fn(u64) -> bool;
        let operators: [(_, Matches); 7] = [
            ("EQ", |it| it == VALUE),
            ("NE", |it| it != VALUE),
            ("LT", |it| it < VALUE),
            ("LE", |it| it <= VALUE),
            ("GT", |it| it > VALUE),
            ("GE", |it| it >= VALUE),
            ("MASKED_EQ", |it| it & VALUE == 4 << 32 | 5),
        ];
        for (name, holds) in operators {
            let condition =
                json!({"index": 1, "value": VALUE, "valueTwo": 4u64 << 32 | 5, "op": format!("SCMP_CMP_{name}")});
            let seen = errors(json!([entry(1, json!([condition]))]), values.iter().map(|it| [0, *it]).collect());
            assert_eq!(seen, Vec::from_iter(values.iter().map(|it| i32::from(holds(*it)))), "{name}");
        }
    }

    #[test]
    fn conditions_hold_together_unless_they_are_on_one_argument() {
        let is = |index, value| json!({"index": index, "value": value, "op": "SCMP_CMP_EQ"});
        let entries = json!([entry(7, json!([is(0, 1), is(1, 2)])), entry(8, json!([is(0, 3), is(0, 4)]))]);
        assert_eq!(errors(entries, vec![[1, 2], [1, 0], [0, 2], [3, 0], [4, 2]]), [7, 0, 0, 8, 8]);
        assert_eq!(errors(json!([entry(9, Value::Null)]), vec![[0, 0]]), [9]);
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    #[allow(unsafe_code)]
    fn a_32_bit_call_meets_its_rule_in_every_form() {
        let listen = json!({"NAMES": ["listen"], "action": "SCMP_ACT_ERRNO", "errnoRet": 77});
        let entries = [entry(78, json!([{"index": 0, "value": 40, "op": "SCMP_CMP_EQ"}])), listen];
        let profile =
            json!({"defaultAction": "SCMP_ACT_ALLOW", "architectures": ["SCMP_ARCH_X86"], "Syscalls": entries});
        let program =
            compile_profile(&outrigger_image::json::from_slice(profile.to_string().as_bytes()).unwrap()).unwrap();
        let call = |(number, first): (x86::Sysno, u64)| {
            let mut result = number as i32;
            // SAFETY: `getppid` takes no argument, and `socketcall` gets a null pointer, which the kernel refuses.
            unsafe {
                std::arch::asm!(
                    "xchg rbx, {0}", "int 0x80", "xchg rbx, {0}", inout(reg) first => _, inout("eax") result,
                    in("ecx") 0, out("r8") _, out("r9") _, out("r10") _, out("r11") _,
                );
            }
            -result
        };
        let confined = std::thread::spawn(move || {
            seccompiler::apply_filter(&program).unwrap();
            [(x86::Sysno::getppid, 1 << 32 | 40), (x86::Sysno::socketcall, 4), (x86::Sysno::socketcall, 5)].map(call)
        });
        assert_eq!(confined.join().unwrap(), [78, 77, libc::EFAULT]);
    }

    #[test]
    fn what_cannot_be_applied_is_refused() {
        let seventh = entry(1, json!([{"index": 6, "value": 0, "op": "SCMP_CMP_EQ"}]));
        let notify = json!({"names": ["read"], "action": "SCMP_ACT_NOTIFY"});
        for entries in [vec![seventh], vec![notify], vec![entry(1, Value::Null); 3000]] {
            let profile = json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": entries});
            assert!(compile_profile(&serde_json::from_value(profile).unwrap()).is_err());
        }
    }
}
