//! Reads the options of a few mounts. The mount table leaves options out, because they are large and seldom needed.

use super::mountinfo::{self, unescape};
use crate::{
    model::{DaemonMount, Device, Text, redact},
    util::{Unavailable, on_worker},
};
use std::io::{BufRead, Read};

const MAX_BYTES: u64 = 64 << 20;

/// Returns the first mount of each filesystem that the process's namespace has.
pub fn mounts_with_options(pid: u32, devices: &[Device]) -> Result<Vec<DaemonMount>, Unavailable> {
    let mut wanted = devices.to_vec();
    on_worker("mount-options", &pid.to_ne_bytes(), move || {
        let mut found = Vec::new();
        let mut lines = mountinfo::open(pid)?.take(MAX_BYTES).split(b'\n');
        while !wanted.is_empty()
            && let Some(line) = lines.next()
        {
            if let Some(mount) = parse(&line?, &wanted) {
                wanted.retain(|device| *device != mount.device);
                found.push(mount);
            }
        }
        Ok(found)
    })
}

fn parse(line: &[u8], wanted: &[Device]) -> Option<DaemonMount> {
    let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
    let [_, _, device, _, point, of_mount, .., b"-", fstype, source, of_filesystem] = fields[..] else {
        return None;
    };
    let device = str::from_utf8(device).ok()?.parse().ok().filter(|device| wanted.contains(device))?;
    // The lists stay escaped, so that a comma in a value cannot start an option.
    let options: Vec<Text> = [of_mount, of_filesystem].into_iter().flat_map(redact::options).collect();
    Some(DaemonMount {
        device,
        point: unescape(point),
        fstype: unescape(fstype),
        source: redact::source(unescape(source).as_bytes()),
        options: crate::util::distinct(options.iter()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_lists_of_options_are_joined_and_redacted() {
        let line = b"2 1 0:40 / /a\\040b rw,nosuid shared:1 - fuse.x s3://k:s@host rw,user_id=0,token=t";
        let mount = parse(line, &[Device(40)]).unwrap();
        assert_eq!((mount.point.as_str(), mount.source.as_str()), ("/a b", "s3://<redacted>@host"));
        assert_eq!(mount.options, ["rw", "nosuid", "user_id=0", "token=<redacted>"].map(Text::from));
        assert_eq!(parse(line, &[Device(41)]), None);
    }
}
