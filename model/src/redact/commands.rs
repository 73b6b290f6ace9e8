//! Redacts the command lines of helpers, FUSE daemons and other programs.

use super::{
    MAX_ARGUMENTS, REDACTED, Text, find, is_identifier, is_sensitive, listed, option, options, settings,
    source, split_at_equals,
};
use crate::kubelet::VolumePath;

/// The probes and the agent read only this much of a command line, give or take its last NUL.
const CUT_AT: usize = 4095;

/// These flags take no value, or take a path.
const SWITCHES: &str = "-- -B -F -M -R -a -c -d -f -i -l -n -q -r -s -u -uz -v -w -y -z --auto-unmount --bind --force \
    --internal-only --lazy --make-private --make-rprivate --make-rshared --make-rslave --make-shared --make-slave --move \
    --no-canonicalize --no-mtab --rbind --read-only --source --target --unmount --verbose \
    -vv --allow-delete --allow-non-empty --allow-other --allow-overwrite --allow-root --background --daemon --debug \
    --enable-xattr --foreground --implicit-dirs --no-syslog --no-usage-report --writeback";

/// The first operand of these programs is the source, and so is that of every `mount.TYPE`.
const SOURCE_FIRST: &str = "gcsfuse geesefs goofys mount mount-s3 s3fs sshfs";
/// These programs take the source after the word `mount`.
const SOURCE_AFTER_VERB: &str = "blobfuse2 juicefs rclone";
/// These programs take `NAME:PATH`. For any other, such a word could be `ID:SECRET`.
const WITH_REMOTES: &str = "geesefs goofys rclone sshfs";

/// Says what the next word is, if it is neither a flag nor a flag's value.
#[derive(Clone, Copy, PartialEq)]
enum Operand {
    Verb,
    Source,
    Unknown,
}

fn is_known_place(arg: &[u8]) -> bool {
    arg.starts_with(b"/dev/") || arg.starts_with(b"/proc/") || VolumePath::parse(&arg.into()).is_some()
}

fn split(raw: &[u8]) -> Vec<&[u8]> {
    let is_cut = raw.len() >= CUT_AT && !raw.ends_with(b"\0");
    let raw = &raw[..raw.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)];
    // A daemon may have rewritten its title to hold its whole command line.
    let separator = if raw.contains(&0) { 0 } else { b' ' };
    let mut words: Vec<_> = raw.split(|byte| *byte == separator).collect();
    // A cut can take away the `@` that shows what is a password.
    if let [_, .., last] = words.as_mut_slice()
        && is_cut
    {
        *last = REDACTED;
    }
    words.truncate(MAX_ARGUMENTS);
    words
}

/// Says whether a word has the shape of a bucket, a remote or a type such as `tmpfs`.
fn is_source(program: &[u8], word: &[u8]) -> bool {
    let place = word.rsplit(|byte| *byte == b'@').next().unwrap_or_default();
    // rclone writes a remote that has no name as `:TYPE:PATH`.
    let colons = place.iter().skip(1).filter(|byte| **byte == b':').count();
    let is_remote = listed(WITH_REMOTES, program) && colons == 1;
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"._-/:~".contains(byte);
    is_identifier(word) || (is_remote && place.iter().all(is_allowed))
}

/// Redacts a helper's arguments, which are separated by NULs.
pub fn arguments(raw: &[u8]) -> Vec<Text> {
    let list = |bytes| options(bytes).iter().map(Text::as_bytes).collect::<Vec<_>>().join(&b',');
    let words = split(raw);
    let path = words.first().and_then(|first| first.split(|byte| *byte == b' ').next()).unwrap_or_default();
    let program = path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
    let mut next = match program {
        _ if listed(SOURCE_FIRST, program) || program.starts_with(b"mount.") => Operand::Source,
        _ if listed(SOURCE_AFTER_VERB, program) => Operand::Verb,
        _ => Operand::Unknown,
    };
    let mut kept = vec![source(path)];
    let mut previous: &[u8] = b"";
    for (index, arg) in words.iter().copied().enumerate().skip(1) {
        let may_be_value = previous.starts_with(b"-")
            && !previous.contains(&b'=')
            && !listed(SWITCHES, previous)
            && (previous == b"-o" || !previous.starts_with(b"-o"));
        let is_operand = !may_be_value && !arg.starts_with(b"-");
        let operand = if is_operand { next } else { Operand::Unknown };
        // After a flag, a word could be the rest of a password, above all in a title. Only the target follows a source.
        let is_before_target = || {
            let is_path = |at| words.get(at).is_some_and(|word: &&[u8]| word.starts_with(b"/"));
            raw.contains(&0) && is_path(index + 1) && !is_path(index + 2)
        };
        let follows_flag = || words[..index].iter().any(|word| word.starts_with(b"-"));
        // A flag that was itself dropped may have been a password. Paths stay out, because they identify a helper's job.
        let setting = (previous.strip_prefix(b"--"))
            .filter(|_| !arg.starts_with(b"-") && !arg.starts_with(b"/"))
            .filter(|_| kept.last().is_some_and(|flag| flag.as_bytes() == previous))
            .and_then(|key| settings::outside_options(key, arg));
        kept.push(match (arg, setting) {
            (_, Some(setting)) => setting,
            // A switch such as `--no-check-certificate` can stand before the mount point.
            _ if may_be_value && is_sensitive(previous) && VolumePath::parse(&arg.into()).is_none() => {
                REDACTED.into()
            }
            _ if matches!(previous, b"-o" | b"--options") => list(arg).into(),
            _ if matches!(previous, b"-t" | b"--types" | b"--type") && is_identifier(arg) => arg.into(),
            ([b'-', b'o', rest @ ..], _) => [b"-o", list(rest).as_slice()].concat().into(),
            ([b'-', b'-', long @ ..], _) => match split_at_equals(long) {
                (name, None) if name.is_empty() || is_identifier(name) => arg.into(),
                (b"options", Some(value)) => [b"--options=", list(value).as_slice()].concat().into(),
                (name, value) => [b"--", option(name, value).as_bytes()].concat().into(),
            },
            ([b'-', letters @ ..], _)
                if letters.len() <= 3 && letters.iter().all(u8::is_ascii_alphanumeric) =>
            {
                arg.into()
            }
            // A slash does not prove that this is a path: one base64 key in 64 starts with a slash.
            _ if may_be_value && !is_known_place(arg) => REDACTED.into(),
            ([b'/', ..], _) => source(arg),
            _ if !arg.starts_with(b"-") && find(arg, b":/").is_some() => source(arg),
            (b"mount", _) if operand == Operand::Verb => arg.into(),
            _ if operand == Operand::Source
                && is_source(program, arg)
                && (!follows_flag() || is_before_target()) =>
            {
                source(arg)
            }
            _ => REDACTED.into(),
        });
        if is_operand {
            next = if next == Operand::Verb && arg == b"mount" { Operand::Source } else { Operand::Unknown };
        }
        previous = arg;
    }
    kept
}

/// Works like [`arguments`] for a program whose syntax is not known. Any word may be a key or a whole script.
pub fn unknown_arguments(raw: &[u8]) -> Vec<Text> {
    let all = arguments(raw);
    let is_harmless = |index: usize, arg: &Text| match arg.as_bytes() {
        bytes if bytes.iter().any(u8::is_ascii_whitespace) => false,
        bytes @ [b'/', ..] => index == 0 || is_known_place(bytes),
        // Here `-t` may give a token and not a type.
        bytes => bytes.starts_with(b"-") || index == 0 || all[index - 1] != *"-t",
    };
    let redact = |(index, arg)| if is_harmless(index, arg) { Text::clone(arg) } else { REDACTED.into() };
    all.iter().enumerate().map(redact).collect()
}

/// Works like [`unknown_arguments`], and also keeps a daemon's mount points and the path of its log.
pub fn daemon_arguments(raw: &[u8], mount_points: &[Text]) -> Vec<Text> {
    let mut kept = unknown_arguments(raw);
    for (index, word) in split(raw).into_iter().enumerate().skip(1) {
        let flag = kept[index - 1].as_bytes().strip_prefix(b"--");
        let is_log =
            word.starts_with(b"/") && flag.is_some_and(|key| settings::is_among(settings::LOG_KEYS, key));
        if is_log || mount_points.contains(&word.into()) {
            kept[index] = source(word);
        }
    }
    kept
}

/// Finds the log that a redacted command line names, as in `--log-file PATH` or `-o logfile=PATH`.
pub fn log_argument(arguments: &[Text]) -> Option<Text> {
    let named = |pair: &[Text]| {
        let word = pair[1].as_bytes();
        let apart = pair[0].as_bytes().strip_prefix(b"--").map(|key| (key, Some(word)));
        let joined = word.strip_prefix(b"--").or(word.strip_prefix(b"-o")).unwrap_or(word);
        let all = apart.into_iter().chain(joined.split(|byte| *byte == b',').map(split_at_equals));
        all.filter(|(key, _)| settings::is_among(settings::LOG_KEYS, key))
            .filter_map(|(_, path)| path)
            .find(|path| !path.starts_with(b"-") && path.iter().any(|byte| b"/.".contains(byte)))
            .map(Text::from)
    };
    arguments.windows(2).find_map(named)
}
