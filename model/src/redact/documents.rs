//! Recognises a document, such as JSON or YAML, that stands where a source is expected.

use super::{REDACTED, settings};
use serde_json::{Map, Value};

/// These begin a document or a value in one. The last four are percent-encoded.
const MARKS: [&str; 11] = ["{", "\"", "<", "['", "map[", ": ", "\n", "%7b", "%22", "%3d", "%3c"];
/// Every JSON object begins like this in base64, and so does every web token.
const ENCODED_JSON: &[u8] = b"eyJ";
/// These are stricter than the sensitive words, because a host or a remote can have a name such as `keystore`.
const SECRET_ENDINGS: &str =
    "_key -key accesskey accountkey apikey credentials passphrase passwd password secret secretkey token";

/// Returns the first place from which the text may be a document, or the value of a secret key.
pub fn start(text: &[u8]) -> Option<usize> {
    (0..text.len()).find(|at| {
        let (before, rest) = text.split_at(*at);
        let is_mark =
            |mark: &&str| rest.get(..mark.len()).is_some_and(|own| own.eq_ignore_ascii_case(mark.as_bytes()));
        // In `ID:SECRET:/BUCKET`, the last part is not the value of the middle one.
        let is_export = || rest.starts_with(b"/") && before[..at - 1].contains(&b':');
        MARKS.iter().any(is_mark)
            || (rest.starts_with(ENCODED_JSON) && !before.last().is_some_and(u8::is_ascii_alphanumeric))
            || (matches!(before.last(), Some(b':' | b' '))
                && ends_in_secret_key(&before[..at - 1])
                && !is_export())
    })
}

pub fn ends_in_secret_key(text: &[u8]) -> bool {
    let word = text.rsplit(|byte| !byte.is_ascii_alphanumeric() && !b"_-".contains(byte)).next();
    let word = word.unwrap_or_default().to_ascii_lowercase();
    matches!(word.as_slice(), b"key" | b"pass" | b"pwd")
        || SECRET_ENDINGS.split(' ').any(|ending| word.ends_with(ending.as_bytes()))
}

/// Keeps only the harmless members of a JSON object. The other keys go too, because a key can be an account's ID.
pub fn json_object(text: &[u8]) -> Option<Vec<u8>> {
    let object: Map<String, Value> = serde_json::from_slice(text).ok()?;
    let member = |(key, value): (&String, &Value)| {
        let kept =
            settings::outside_options(key.to_ascii_lowercase().as_bytes(), value.as_str()?.as_bytes())?;
        Some(format!("{}:{}", Value::from(key.as_str()), Value::from(kept.to_string())).into_bytes())
    };
    let mut members: Vec<_> = object.iter().filter_map(member).collect();
    if members.len() < object.len() {
        members.push(REDACTED.to_vec());
    }
    Some([b"{", members.join(&b',').as_slice(), b"}"].concat())
}

/// Replaces an object that a line quotes. An object that was cut takes the rest of the line with it.
pub fn without_object(line: &[u8]) -> Vec<u8> {
    let opens = |at: &usize| line[*at] == b'{' && line[*at..].iter().any(|byte| b":=".contains(byte));
    let Some(start) = (0..line.len()).find(opens) else { return line.to_vec() };
    let end = line.iter().rposition(|byte| *byte == b'}').filter(|end| *end > start);
    // The SCSI and ATA layers put plain words between braces.
    if end.is_some_and(|end| !line[start..end].iter().any(|byte| b":=".contains(byte))) {
        return line.to_vec();
    }
    [&line[..start], REDACTED, end.map_or(&[], |end| &line[end + 1..])].concat()
}
