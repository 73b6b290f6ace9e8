//! Records a path argument and the directory that it is relative to, while the caller still holds that
//! directory.

use crate::{
    kernel::{int, offset, word},
    task,
    writer::Writer,
};
use core::hint::black_box;
use mountwatch_ebpf::{
    layout::ProbeField,
    records::{Base, Tag, base},
};

pub const CURRENT_DIRECTORY: u64 = -100_i64 as u64;
/// Limits the directories and mounts that one walk crosses. A volume's directory is about twelve levels deep.
const WALK_STEPS: usize = 48;

pub const NO_BASE: Base = Base { file: 0, state: base::UNUSED, device: 0 };

/// Appends the string at `address` (none if it is 0) as `tag`, then the components of its base.
#[inline(always)]
pub fn record(writer: &mut Writer, tag: Tag, directory: u64, address: u64, out: &mut Base) {
    *out = NO_BASE;
    let text = writer.length() + 1;
    let (mut process, mut fd, mut state) = (0, directory as u32, base::RELATIVE);
    // SAFETY: `at` leaves room for 64 bytes.
    if writer.user_string(tag, address) && unsafe { writer.at(text).read() } == b'/' {
        let Some(link) = proc_link(writer, text) else { return };
        (process, fd, state) = (link.0, link.1 as u32, base::PROC_LINK);
    }
    let owner = if process == 0 { task::current() } else { task::find(task::current(), process) };
    let fs = word(owner, ProbeField::TaskFs);
    let path = if fd == CURRENT_DIRECTORY as u32 {
        fs + offset(ProbeField::FsCwd)
    } else {
        out.file = task::file(owner, fd);
        out.file + offset(ProbeField::FilePath)
    };
    out.state = state;
    let dentry = word(path, ProbeField::PathDentry);
    out.device = int(word(dentry, ProbeField::DentrySuper), ProbeField::SuperDevice);
    let components = if matches!(tag, Tag::Source) { Tag::SourceBase } else { Tag::TargetBase };
    if dentry == 0 || !walk(writer, components, path, fs + offset(ProbeField::FsRoot)) {
        out.state = base::NAMELESS;
    }
}

/// Appends the names from `path` up to `root`, or up to the top of another namespace. Returns false if the
/// path has no name.
#[inline(always)]
fn walk(writer: &mut Writer, tag: Tag, path: u64, root: u64) -> bool {
    let mount_of = |path| word(path, ProbeField::PathMount).wrapping_sub(offset(ProbeField::MountPublic));
    let (root_mount, root_dentry) = (mount_of(root), word(root, ProbeField::PathDentry));
    let first_mount = mount_of(path);
    let (mut mount, mut dentry) = (first_mount, word(path, ProbeField::PathDentry));
    for _ in 0..WALK_STEPS {
        if black_box((mount ^ root_mount) | (dentry ^ root_dentry)) == 0 {
            return true;
        }
        if dentry == word(mount, ProbeField::MountRoot) {
            let parent = word(mount, ProbeField::MountParent);
            if parent == mount {
                return mount != first_mount;
            }
            (dentry, mount) = (word(mount, ProbeField::MountPoint), parent);
        } else {
            writer.kernel_string(tag, word(dentry, ProbeField::DentryName));
            dentry = word(dentry, ProbeField::DentryParent);
        }
    }
    false
}

/// Parses `/proc/{self,thread-self,PID}/fd/N` into the process (0 for the caller) and the descriptor.
#[inline(always)]
fn proc_link(writer: &Writer, start: usize) -> Option<(u64, u64)> {
    let (process, next) = if has(writer, start, b"/proc/self/") {
        (0, start + 10)
    } else if has(writer, start, b"/proc/thread-self/") {
        (0, start + 17)
    } else if has(writer, start, b"/proc/") {
        number(writer, start + 6)?
    } else {
        return None;
    };
    if !has(writer, next, b"/fd/") {
        return None;
    }
    Some((process, number(writer, next + 4)?.0))
}

#[inline(always)]
fn has<const LENGTH: usize>(writer: &Writer, position: usize, text: &[u8; LENGTH]) -> bool {
    let start = writer.at(position);
    let mut difference = 0;
    for (index, expected) in text.iter().enumerate() {
        // SAFETY: `at` leaves room for 64 bytes.
        difference |= unsafe { start.add(index).read_volatile() } ^ expected;
    }
    difference == 0
}

/// Returns the decimal number at `position`, and the position after it.
#[inline(always)]
fn number(writer: &Writer, position: usize) -> Option<(u64, usize)> {
    let start = writer.at(position);
    let (mut value, mut digits, mut going) = (0, 0, 1);
    for index in 0..8 {
        // SAFETY: `at` leaves room for 64 bytes.
        let digit = u64::from(unsafe { start.add(index).read_volatile() }.wrapping_sub(b'0'));
        // Arithmetic replaces a branch here, so that the verifier checks one path and not eight.
        going &= black_box(digit.wrapping_sub(10)) >> 63;
        value += black_box(going) * (value * 9 + digit);
        digits += going;
    }
    (digits > 0).then_some((value, position + digits as usize))
}
