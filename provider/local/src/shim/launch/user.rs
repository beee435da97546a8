//! Who a container runs as, by its image's `/etc/passwd` and `/etc/group`.

use std::io;

use crate::linux::ids::IdRange;
use crate::protocol::{Program, UserRequest};

#[derive(Default)]
pub(super) struct Accounts {
    pub(super) passwd: String,
    pub(super) group: String,
}

fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(|row| row.len() >= 4)
}

/// The kernel takes the largest number to mean "leave as it is", which here would be root.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

/// Gives `program` its ids, and `HOME` if it has none.
pub(super) fn apply(request: &UserRequest, accounts: &Accounts, ids: IdRange, program: &mut Program) -> io::Result<()> {
    let unknown = |name: &str, file: &str| io::Error::other(format!("{name:?} is not in the image's {file}"));
    let user = if request.user.is_empty() { "0" } else { &request.user };
    let account = rows(&accounts.passwd).find(|row| id(user).map_or(row[0] == user, |uid| id(row[2]) == Some(uid)));
    let column = |index: usize| account.as_ref().and_then(|row| row.get(index).copied());
    program.uid = id(user).or_else(|| id(column(2)?)).ok_or_else(|| unknown(user, "/etc/passwd"))?;
    program.gid = match request.group.as_str() {
        "" => column(3).and_then(id).unwrap_or(0),
        group => id(group)
            .or_else(|| id(rows(&accounts.group).find(|row| row[0] == group)?[2]))
            .ok_or_else(|| unknown(group, "/etc/group"))?,
    };
    let member = |row: &Vec<&str>| !request.strict && row[3].split(',').any(|name| Some(name) == column(0));
    let from_image = rows(&accounts.group).filter(member).filter_map(|row| id(row[2]));
    program.groups = from_image.chain(request.groups.iter().copied()).chain([program.gid]).collect();
    program.groups.sort_unstable();
    program.groups.dedup();
    program.env.retain(|(name, value)| name != "HOME" || !value.is_empty());
    if !program.env.iter().any(|(name, _)| name == "HOME") {
        program.env.push(("HOME".into(), column(5).filter(|home| !home.is_empty()).unwrap_or("/").into()));
    }
    program.as_account &= program.uid != 0;
    program.as_account |= ids == IdRange::SINGLE || !ids.has_user(program.uid) || !ids.has_group(program.gid);
    program.owns_all_files &= program.uid != 0 && !program.as_account;
    program.groups.retain(|group| ids.has_group(*group));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(user: &str, group: &str, strict: bool, ids: IdRange) -> io::Result<Program> {
        let accounts = Accounts {
            passwd: "root:x:0:0::/root:/bin/sh\nbroken\napp:x:100:101::/srv:/bin/sh\n".into(),
            group: "app:x:101:\nstaff:x:50:other,app\n".into(),
        };
        let request = UserRequest { user: user.into(), group: group.into(), groups: vec![7], strict };
        let mut program = Program::default();
        apply(&request, &accounts, ids, &mut program).map(|()| program)
    }

    #[test]
    fn names_and_numbers_resolve_through_the_image() {
        let cases = [
            (("", "", false), (0, 0, vec![0, 7], "/root")),
            (("app", "", false), (100, 101, vec![7, 50, 101], "/srv")),
            (("100", "", true), (100, 101, vec![7, 101], "/srv")),
            (("app", "staff", false), (100, 50, vec![7, 50], "/srv")),
            (("1000", "", false), (1000, 0, vec![0, 7], "/")),
        ];
        for ((user, group, strict), expected) in cases {
            let program = resolve(user, group, strict, IdRange::ALL).unwrap();
            assert_eq!((program.uid, program.gid, program.groups, program.env[0].1.as_str()), expected, "{user}");
        }
    }

    #[test]
    fn an_unknown_user_never_becomes_root() {
        for (user, group) in [("ghost", ""), ("app", "ghost"), ("4294967295", ""), ("-1", "")] {
            assert!(resolve(user, group, false, IdRange::ALL).is_err(), "{user}:{group}");
        }
    }

    #[test]
    fn a_user_that_the_sandbox_lacks_keeps_its_number_and_is_the_nodes_account() {
        let few = IdRange { users: 200, groups: 200 };
        for (user, ids, uid, as_account) in [
            ("app", IdRange::SINGLE, 100, true),
            ("", IdRange::SINGLE, 0, true),
            ("app", few, 100, false),
            ("200", few, 200, true),
        ] {
            let program = resolve(user, "", false, ids).unwrap();
            assert_eq!((program.uid, program.as_account), (uid, as_account), "{user} of {ids:?}");
        }
    }
}
