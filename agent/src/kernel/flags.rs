//! Names the flags of the mount syscalls.

use crate::model::Text;
use mountwatch_ebpf::records::Call;

/// A table has a prefix, and the name of each bit from the lowest up. `-` is a bit without a name.
type Bits = (&'static str, &'static str);

const MOUNT: Bits = (
    "MS_",
    "RDONLY NOSUID NODEV NOEXEC SYNCHRONOUS REMOUNT MANDLOCK DIRSYNC NOSYMFOLLOW - NOATIME NODIRATIME BIND MOVE REC SILENT \
     POSIXACL UNBINDABLE PRIVATE SLAVE SHARED RELATIME KERNMOUNT I_VERSION STRICTATIME LAZYTIME",
);
const UMOUNT: Bits = ("", "MNT_FORCE MNT_DETACH MNT_EXPIRE UMOUNT_NOFOLLOW");
const FSPICK: Bits = ("FSPICK_", "CLOEXEC SYMLINK_NOFOLLOW NO_AUTOMOUNT EMPTY_PATH");
const MOVE: Bits = (
    "MOVE_MOUNT_",
    "F_SYMLINKS F_AUTOMOUNTS F_EMPTY_PATH - T_SYMLINKS T_AUTOMOUNTS T_EMPTY_PATH - SET_GROUP BENEATH",
);
const AT: Bits = (
    "",
    "OPEN_TREE_CLONE - - - - - - - AT_SYMLINK_NOFOLLOW - - AT_NO_AUTOMOUNT AT_EMPTY_PATH - - AT_RECURSIVE - - - OPEN_TREE_CLOEXEC",
);
const ATTRIBUTES: &str =
    "RDONLY NOSUID NODEV NOEXEC NOATIME STRICTATIME - NODIRATIME - - - - - - - - - - - - IDMAP NOSYMFOLLOW";
const ATIME_ATTRIBUTES: u64 = 0x70;
const FSCONFIG: &str = "SET_FLAG SET_STRING SET_BINARY SET_PATH SET_PATH_EMPTY SET_FD CMD_CREATE CMD_RECONFIGURE CMD_CREATE_EXCL";

/// `attributes` is what a `struct mount_attr` sets, clears and propagates. A cleared flag starts with `-`.
pub fn of_call(call: Call, args: [u64; 5], attributes: [u64; 3]) -> Vec<Text> {
    // These arguments are `int`s, and the upper halves of their registers can hold anything.
    let int = |index: usize| u64::from(args[index] as u32);
    let mut names = Vec::new();
    let mut add = |value, bits| decode(value, bits, &mut names);
    match call {
        // Old programs put a magic number in the upper half, which the kernel drops.
        Call::Mount if args[3] & 0xffff_0000 == 0xc0ed_0000 => add(args[3] & 0xffff, MOUNT),
        Call::Mount => add(args[3], MOUNT),
        Call::Umount2 => add(int(1), UMOUNT),
        Call::Fsopen => add(int(1), ("FSOPEN_", "CLOEXEC")),
        Call::Fsconfig => match FSCONFIG.split(' ').nth(int(1) as usize) {
            Some(command) => return vec![format!("FSCONFIG_{command}").into()],
            None => add(int(1), ("", "-")),
        },
        Call::Fsmount => {
            add(int(1), ("FSMOUNT_", "CLOEXEC"));
            add(int(2), ("MOUNT_ATTR_", ATTRIBUTES));
        }
        Call::Fspick => add(int(2), FSPICK),
        Call::MoveMount => add(int(4), MOVE),
        Call::OpenTree | Call::OpenTreeAttr | Call::MountSetattr => {
            add(int(2), AT);
            add(attributes[0], ("MOUNT_ATTR_", ATTRIBUTES));
            add(attributes[1] & !ATIME_ATTRIBUTES, ("-MOUNT_ATTR_", ATTRIBUTES));
            add(attributes[2], MOUNT);
        }
        Call::PivotRoot => {}
    }
    names
}

fn decode(mut value: u64, (prefix, bits): Bits, names: &mut Vec<Text>) {
    for (bit, name) in bits.split(' ').enumerate() {
        if value >> bit == 0 {
            break;
        }
        if name != "-" && value >> bit & 1 != 0 {
            names.push([prefix, name].concat().into());
            value &= !(1 << bit);
        }
    }
    if value != 0 {
        names.push(format!("{value:#x}").into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(call: Call, args: [u64; 5], attributes: [u64; 3]) -> String {
        of_call(call, args, attributes).iter().map(Text::as_str).collect::<Vec<_>>().join("|")
    }

    #[test]
    fn names_agree_with_libc() {
        let flags = libc::MS_RDONLY | libc::MS_BIND | libc::MS_SHARED | libc::MS_LAZYTIME | 1 << 30;
        assert_eq!(
            names(Call::Mount, [0, 0, 0, flags, 0], [0; 3]),
            "MS_RDONLY|MS_BIND|MS_SHARED|MS_LAZYTIME|0x40000000"
        );
        assert_eq!(names(Call::Mount, [0, 0, 0, libc::MS_MGC_VAL | libc::MS_REC, 0], [0; 3]), "MS_REC");
        assert_eq!(
            names(Call::Umount2, [0, 0xff << 32 | libc::MNT_DETACH as u64, 0, 0, 0], [0; 3]),
            "MNT_DETACH"
        );
        let at = u64::from(libc::OPEN_TREE_CLOEXEC) | (libc::AT_EMPTY_PATH | libc::AT_RECURSIVE) as u64;
        assert_eq!(
            names(
                Call::OpenTreeAttr,
                [0, 0, at, 0, 0],
                [libc::MOUNT_ATTR_IDMAP, libc::MOUNT_ATTR_RDONLY, libc::MS_SLAVE]
            ),
            "AT_EMPTY_PATH|AT_RECURSIVE|OPEN_TREE_CLOEXEC|MOUNT_ATTR_IDMAP|-MOUNT_ATTR_RDONLY|MS_SLAVE"
        );
    }
}
