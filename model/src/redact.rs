//! Removes secrets from sources, options and arguments. A value is kept only if it is known to be harmless.

use super::{Text, kubelet::VolumePath};

const REDACTED: &[u8] = b"<redacted>";
const MAX_OPTIONS: usize = 128;
const MAX_ARGUMENTS: usize = 64;

/// The values of these options are settings or addresses.
const HARMLESS_KEYS: &str = "acdirmax acdirmin acregmax acregmin actimeo addr allocsize barrier blksize bsize cache \
    clientaddr commit compress context data defcontext dir_mode dirmode dmask echo_interval errors fd file_mode fmask \
    fscontext fsname fstype gid group_id hidepid huge index iocharset ip local_lock logbsize logbufs lookupcache \
    lowerdir lowerdir+ max_read mds_namespace metacopy minorversion mode mon_addr mountaddr mountport mountproto \
    mountvers msize namlen nconnect nfsvers nr_blocks nr_inodes port proto ptmxmode redirect_dir retrans retry \
    rootcontext rootmode rsize sec size source stripe subtype subvol subvolid sunit swidth timeo trans uid umask unc \
    upperdir user_id vers version workdir wsize xino";

/// These options have no value. Each is also accepted with `no` in front.
const FLAGS: &str = "_netdev ac acl allow_other allow_root async atime attr2 auto auto_unmount barrier bg bind brl \
    cto debug default_permissions defaults delalloc dev diratime dirsync discard empty exec fail fg forcegid forceuid \
    fsc grpquota guest hard init_itable inode32 inode64 intr iversion largeio lazytime load lock loop mand mapposix \
    mfsymlinks move newinstance nonempty perm private prjquota quota rbind rdirplus rdma recovery relatime remount \
    resvport ro rprivate rshared rslave rw seal seclabel serverino shared sharecache sharesock slave sloppy soft \
    softerr strictatime suid swap symfollow sync tcp udp unbindable unix user user_xattr users userxattr usrquota \
    uuid volatile wsync";

/// These flags of helpers take no value, or take a path.
const SWITCHES: &str = "-- -B -F -M -R -a -c -d -f -i -l -n -q -r -s -u -uz -v -w -y -z --auto-unmount --bind --force \
    --internal-only --lazy --make-private --make-rprivate --make-rshared --make-rslave --make-shared --make-slave --move \
    --no-canonicalize --no-mtab --rbind --read-only --source --target --unmount --verbose";

/// Text with one of these words is a real key, and not the rest of a secret that contains a comma.
const SENSITIVE_WORDS: [&str; 14] = [
    "access", "account", "auth", "cert", "cred", "domain", "endpoint", "key", "name", "pass", "secret",
    "token", "url", "user",
];

fn listed(list: &str, word: &[u8]) -> bool {
    list.split(' ').any(|known| known.as_bytes() == word)
}

fn is_flag(word: &[u8]) -> bool {
    listed(FLAGS, word) || word.strip_prefix(b"no").is_some_and(|rest| listed(FLAGS, rest))
}

fn is_identifier(word: &[u8]) -> bool {
    let allowed = |byte: &u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-' | b'.' | b'+');
    (1..=40).contains(&word.len()) && word.iter().all(allowed)
}

fn is_sensitive(key: &[u8]) -> bool {
    let key = key.to_ascii_lowercase();
    SENSITIVE_WORDS.iter().any(|word| find(&key, word.as_bytes()).is_some())
}

fn find(bytes: &[u8], needle: &[u8]) -> Option<usize> {
    bytes.windows(needle.len()).position(|window| window == needle)
}

fn split_at_equals(option: &[u8]) -> (&[u8], Option<&[u8]>) {
    find(option, b"=").map_or((option, None), |at| (&option[..at], Some(&option[at + 1..])))
}

/// Removes credentials and parameters from a device, a remote or a URL.
pub fn source(source: &[u8]) -> Text {
    let scheme = find(source, b"://")
        .filter(|end| source[..*end].iter().all(|b| b.is_ascii_alphanumeric() || b"+-.#:".contains(b)));
    let is_path = source.starts_with(b"/") && !source.starts_with(b"//");
    if is_path && !source.iter().any(|byte| b"=:?".contains(byte)) {
        return source.into();
    }
    let start = scheme.map_or(if source.starts_with(b"//") { 2 } else { 0 }, |end| end + 3);
    let (mut kept, mut rest) = (source[..start].to_vec(), &source[start..]);
    let parameters = |bytes: &[u8]| {
        let has_values = bytes.contains(&b'=');
        bytes.iter().position(|byte| {
            b"?;=".contains(byte) || (has_values && *byte == b',') || (start > 0 && *byte == b'#')
        })
    };
    if let Some(at) = rest.iter().rposition(|byte| *byte == b'@') {
        kept.extend(REDACTED);
        // The `@` may be inside a parameter. The text after it is then not a host.
        if parameters(&rest[..at]).is_some() {
            return kept.into();
        }
        rest = &rest[at..];
    }
    // Before an export's path there are only hosts and ports, and not `KEY:SECRET`.
    if let Some(end) = find(rest, b":/")
        .filter(|end| start == 0 && !rest.contains(&b'[') && parameters(&rest[..*end]).is_none())
    {
        let is_port = |text: &[u8]| text.iter().all(u8::is_ascii_digit);
        if !rest[..end]
            .split(|byte| *byte == b',')
            .all(|host| host.split(|byte| *byte == b':').skip(1).all(is_port))
        {
            kept.extend(REDACTED);
            rest = &rest[end..];
        }
    }
    match parameters(rest) {
        Some(at) => kept.extend(rest[..=at].iter().chain(REDACTED)),
        None => kept.extend(rest),
    }
    kept.into()
}

/// Redacts one option whose key and value are given separately, as in `fsconfig`.
pub fn option(key: &[u8], value: Option<&[u8]>) -> Text {
    match value {
        None if is_flag(key) => key.into(),
        Some(value) if listed(HARMLESS_KEYS, key) => [key, b"=", source(value).as_bytes()].concat().into(),
        Some(_) if is_identifier(key) => [key, b"=", REDACTED].concat().into(),
        _ => REDACTED.into(),
    }
}

/// Redacts a comma-separated list of options.
pub fn options(list: &[u8]) -> Vec<Text> {
    let mut quoted = false;
    let ends_option = move |byte: &u8| {
        quoted ^= *byte == b'"';
        *byte == b',' && !quoted
    };
    let mut after_secret = false;
    let mut kept = Vec::new();
    for (key, value) in list.split(ends_option).filter(|piece| !piece.is_empty()).map(split_at_equals) {
        if kept.len() == MAX_OPTIONS {
            kept.push("<more>".into());
            break;
        }
        let maybe_tail = after_secret && value.is_some() && !listed(HARMLESS_KEYS, key) && !is_sensitive(key);
        let text = if maybe_tail { REDACTED.into() } else { option(key, value) };
        after_secret |= find(text.as_bytes(), REDACTED).is_some();
        kept.push(text);
    }
    kept
}

/// Redacts a line of the kernel log. The kernel may quote an option that it does not know.
pub fn log_line(line: &[u8]) -> Text {
    let word = |word: &[u8]| match split_at_equals(word) {
        (key, Some(_)) if word.starts_with(b"'") || word.starts_with(b"\"") || is_sensitive(key) => {
            [key, b"=", REDACTED].concat()
        }
        _ if find(word, b"://").is_some() => source(word).as_bytes().to_vec(),
        _ => word.to_vec(),
    };
    line.split(|byte| *byte == b' ').map(word).collect::<Vec<_>>().join(&b' ').into()
}

/// Redacts a message from kubelet or a driver, and puts it on one line. The message may quote a whole
/// command.
pub fn message(text: &str) -> Text {
    let (mut words, mut before) = (Vec::new(), "");
    for word in text.split_whitespace() {
        let key = before.trim_matches(|each: char| !each.is_alphanumeric());
        let is_value =
            (before.starts_with('-') || before.ends_with([':', '='])) && is_sensitive(key.as_bytes());
        words.push(match word {
            _ if is_value
                || ["basic", "bearer", "token"].iter().any(|scheme| key.eq_ignore_ascii_case(scheme)) =>
            {
                REDACTED.to_vec()
            }
            _ if before == "-o" || (word != "=" && word.contains('=') && !word.contains("://")) => {
                options(word.as_bytes()).iter().map(Text::as_bytes).collect::<Vec<_>>().join(&b',')
            }
            _ => match word
                .split_once(':')
                .filter(|(key, value)| !value.is_empty() && is_sensitive(key.as_bytes()))
            {
                Some((key, _)) => [key.as_bytes(), b":", REDACTED].concat(),
                None if word.contains('@') => source(word.as_bytes()).as_bytes().to_vec(),
                None => log_line(word.as_bytes()).as_bytes().to_vec(),
            },
        });
        before = word;
    }
    words.join(&b' ').into()
}

/// Redacts a helper's arguments, which are separated by NULs.
pub fn arguments(raw: &[u8]) -> Vec<Text> {
    let list = |bytes| options(bytes).iter().map(Text::as_bytes).collect::<Vec<_>>().join(&b',');
    let mut previous: &[u8] = b"";
    let mut kept = Vec::new();
    let raw = &raw[..raw.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)];
    // A daemon may have rewritten its title to hold its whole command line.
    let separator = if raw.contains(&0) { 0 } else { b' ' };
    for arg in raw.split(|byte| *byte == separator).take(MAX_ARGUMENTS) {
        let may_be_value = previous.starts_with(b"-")
            && !previous.contains(&b'=')
            && !listed(SWITCHES, previous)
            && !previous.starts_with(b"-o");
        let is_known_place = || {
            arg.starts_with(b"/dev/")
                || arg.starts_with(b"/proc/")
                || VolumePath::parse(&arg.into()).is_some()
        };
        kept.push(match arg {
            _ if kept.is_empty() => source(arg.split(|byte| *byte == b' ').next().unwrap_or_default()),
            _ if may_be_value && is_sensitive(&previous.to_ascii_lowercase()) => REDACTED.into(),
            _ if matches!(previous, b"-o" | b"--options") => list(arg).into(),
            _ if matches!(previous, b"-t" | b"--types" | b"--type") && is_identifier(arg) => arg.into(),
            [b'-', b'o', rest @ ..] => [b"-o", list(rest).as_slice()].concat().into(),
            [b'-', b'-', long @ ..] => match split_at_equals(long) {
                (name, None) if name.is_empty() || is_identifier(name) => arg.into(),
                (b"options", Some(value)) => [b"--options=", list(value).as_slice()].concat().into(),
                (name, value) => [b"--", option(name, value).as_bytes()].concat().into(),
            },
            [b'-', letters @ ..] if letters.len() <= 3 && letters.iter().all(u8::is_ascii_alphanumeric) => {
                arg.into()
            }
            // A slash does not prove that this is a path: one base64 key in 64 starts with a slash.
            _ if may_be_value && !is_known_place() => REDACTED.into(),
            [b'/', ..] => source(arg),
            _ if !arg.starts_with(b"-") && find(arg, b":/").is_some() => source(arg),
            _ => REDACTED.into(),
        });
        previous = arg;
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drivers_message_keeps_its_prose_and_loses_its_secrets() {
        let said = message(
            "rpc error: code = Internal desc = mount failed\n-t cifs -o vers=3,password=hunter2,tail //u:hunter2@h/s \
             --secret-key hunter2 {\"Token\":\"hunter2\"} sig=hunter2 https://h/b?sig=hunter2 Authorization: Bearer hunter2 Authorization: Basic hunter2",
        );
        assert!(
            said.as_str().starts_with("rpc error: code = Internal desc = mount failed -t cifs -o vers=3,"),
            "{said}"
        );
        assert!(!said.as_str().contains("hunter2") && !said.as_str().contains("tail"), "{said}");
    }
    use proptest::prelude::*;

    fn joined(texts: Vec<Text>, separator: &str) -> String {
        texts.iter().map(Text::to_string).collect::<Vec<_>>().join(separator)
    }

    #[test]
    fn sources_keep_the_host_and_lose_credentials() {
        for (raw, expected) in [
            ("/dev/disk/by-id/x@y", "/dev/disk/by-id/x@y"),
            ("10.0.0.1:6789,10.0.0.2:6789:/export", "10.0.0.1:6789,10.0.0.2:6789:/export"),
            ("redis://user:p/w@d@db:6379/1", "redis://<redacted>@db:6379/1"),
            ("//user%word@server/share", "//<redacted>@server/share"),
            ("AKID:secret:/bucket", "<redacted>:/bucket"),
            ("https://blob/c?sig=abc", "https://blob/c?<redacted>"),
            ("https://blob/c?token=ab@cd", "https://<redacted>"),
            (":s3,secret_access_key=abc:bucket", ":s3,<redacted>"),
        ] {
            assert_eq!(source(raw.as_bytes()).as_str(), expected);
        }
    }

    #[test]
    fn options_keep_what_is_known_to_be_harmless() {
        let raw =
            b"nosuid,data=ordered,context=\"a:s0:c1,c2\",odd=1,password=ab,,cd=e,fg7,api_key=x,vers=3.0";
        let expected = "nosuid data=ordered context=\"a:s0:c1,c2\" odd=<redacted> password=<redacted> <redacted> \
            <redacted> api_key=<redacted> vers=3.0";
        assert_eq!(joined(options(raw), " "), expected);
    }

    #[test]
    fn arguments_keep_flags_and_paths() {
        let raw = "mount -t cifs -o ro,pass=x --secret-key /k --token=t -pword word //u:p@h/s /mnt/a"
            .replace(' ', "\0");
        let expected = "mount -t cifs -o ro,pass=<redacted> --secret-key <redacted> --token=<redacted> <redacted> \
            <redacted> //<redacted>@h/s /mnt/a";
        assert_eq!(joined(arguments(raw.as_bytes()), " "), expected);
    }

    #[test]
    fn the_word_after_an_unknown_flag_is_kept_only_if_it_is_a_known_place() {
        let raw = b"mount.x --sk /abc -p pa:/abc --Password /dev/abc -p /dev/sdb --bind /a\0\0";
        let expected = "mount.x --sk <redacted> -p <redacted> --<redacted> <redacted> -p /dev/sdb --bind /a";
        assert_eq!(joined(arguments(raw), " "), expected);
    }

    proptest! {
        #[test]
        fn no_part_of_a_secret_survives(head in "[!-~]{0,6}", tail in "[!-~]{0,6}") {
            let secret = format!("{head}Zq9X{tail}");
            let outputs = [
                joined(options(format!("ro,password={secret},uid=1").as_bytes()), ","),
                source(format!("s3://id:{secret}@host/bucket").as_bytes()).to_string(),
                source(format!("https://host/bucket?sig={secret}").as_bytes()).to_string(),
                joined(arguments(format!("mount.x\0--password\0{secret}\0--key={secret}").as_bytes()), " "),
            ];
            prop_assert!(outputs.iter().all(|output| !output.contains("Zq9X")), "{outputs:?}");
        }

        #[test]
        fn any_bytes_are_accepted(bytes in prop::collection::vec(any::<u8>(), 0..300)) {
            prop_assert!(options(&bytes).len() <= MAX_OPTIONS + 1 && arguments(&bytes).len() <= MAX_ARGUMENTS);
            prop_assert!(source(&bytes).as_bytes().len() <= bytes.len() + 3 * REDACTED.len());
        }
    }
}
