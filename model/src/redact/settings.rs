//! Knows which named values are harmless, whether they come as an option, a long flag or a member of an object.

use super::{REDACTED, Text, find, is_identifier, listed, source};

/// The values of these mount options are settings or addresses.
const MOUNT_KEYS: &str = "acdirmax acdirmin acregmax acregmin actimeo addr allocsize barrier blksize bsize cache \
    clientaddr commit compress context data defcontext dir_mode dirmode dmask echo_interval errors fd file_mode fmask \
    fscontext fsname fstype gid group_id hidepid huge index iocharset ip local_lock logbsize logbufs lookupcache \
    lowerdir lowerdir+ max_read mds_namespace metacopy minorversion mode mon_addr mountaddr mountport mountproto \
    mountvers msize namlen nconnect nfsvers nr_blocks nr_inodes port proto ptmxmode redirect_dir retrans retry \
    rootcontext rootmode rsize sec size source stripe subtype subvol subvolid sunit swidth timeo trans uid umask unc \
    upperdir user_id vers version workdir wsize xino";

/// These are settings of FUSE clients. Each is also accepted with `_` for `-`.
const CLIENT_KEYS: &str = "attr-cache attr-timeout buffer-size bwlimit cache-size connect-timeout contimeout dbglevel \
    dir-cache-time entry-cache entry-timeout get-timeout io-retries log-level log-severity low-level-retries \
    max-background max-threads max-uploads max-write memory-limit multipart-size parallel-count poll-interval \
    put-timeout readwrite-timeout retries storage timeout transfers vfs-cache-max-age vfs-cache-max-size \
    vfs-cache-mode vfs-read-ahead vfs-write-back \
    dir-mode file-mode gid port subvol uid umask";

/// The values of these are the path of a daemon's log.
pub const LOG_KEYS: &str = "log log-dir log-directory log-file log-file-path log-path logfile";

/// A key that ends in one of these words names a place, as in `--s3-endpoint`.
const PLACE_WORDS: &str = "bucket endpoint host hostname region server url";
const SECRET_WORDS: [&str; 6] = ["auth", "cred", "key", "pass", "secret", "token"];

pub fn is_among(list: &str, key: &[u8]) -> bool {
    listed(list, &key.iter().map(|byte| if *byte == b'_' { b'-' } else { *byte }).collect::<Vec<_>>())
}

/// Returns what may be shown of an option's value, or `None` if its key is not known to be harmless.
pub fn value(key: &[u8], value: &[u8]) -> Option<Text> {
    match value {
        _ if !listed(MOUNT_KEYS, key) => outside_options(key, value),
        // For any program but a filesystem, `--data=` is a payload.
        _ if key == b"data" && !listed("journal ordered writeback", value) => None,
        // An SELinux context is quoted, because it has commas.
        [b'"', inner @ .., b'"'] => Some([b"\"", source(inner).as_bytes(), b"\""].concat().into()),
        _ => Some(source(value)),
    }
}

/// Works like [`value`] where a mount option's key, such as `context` or `index`, could mean anything.
pub fn outside_options(key: &[u8], value: &[u8]) -> Option<Text> {
    if is_among(CLIENT_KEYS, key) || is_among(LOG_KEYS, key) {
        return Some(source(value));
    }
    let last_word = key.rsplit(|byte| b"-_".contains(byte)).next()?;
    let is_secret = SECRET_WORDS.iter().any(|word| find(key, word.as_bytes()).is_some());
    (is_identifier(key) && listed(PLACE_WORDS, last_word) && !is_secret).then(|| place(value))?
}

/// Keeps a name with its port, or a URL up to its host. The path of a shared link is itself a credential.
fn place(value: &[u8]) -> Option<Text> {
    let Some(scheme) = find(value, b"://") else {
        let mut parts = value.splitn(2, |byte| *byte == b':');
        let is_name = parts.next()?.iter().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(byte));
        return (is_name && parts.all(|port| port.iter().all(u8::is_ascii_digit))).then(|| source(value));
    };
    let url = source(value);
    let host =
        url.as_bytes().get(scheme + 3..).filter(|_| url.as_bytes().starts_with(&value[..scheme + 3]))?;
    Some(match find(host, b"/").filter(|slash| slash + 1 < host.len()) {
        Some(slash) => [&value[..scheme + 3], &host[..=slash], REDACTED].concat().into(),
        None => url,
    })
}
