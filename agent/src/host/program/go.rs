//! Reads the build information that Go 1.18 and later put in an executable.

use crate::model::{GoBuild, Text};
use elf::{
    abi::{EI_NIDENT, SHF_WRITE, SHT_PROGBITS},
    endian::AnyEndian,
    file::{FileHeader, parse_ident},
    section::SectionHeaderTable,
};
use std::{fs::File, os::unix::fs::FileExt};

const MAGIC: &[u8] = b"\xff Go buildinf:";
const HEADER_BYTES: usize = 32;
/// This flag says that the strings follow the header. Older releases store pointers to them.
const INLINE: u8 = 2;
/// The list of modules stands between two markers of this size.
const MARKER_BYTES: usize = 16;
const MAX_SECTIONS: u16 = 128;
const SECTION_HEADER_BYTES: u64 = 64;
const MAX_BYTES: u64 = 256 << 10;
const MAX_WORD_BYTES: usize = 200;

/// The `elf` crate's own stream would allocate as much as the file asks for, so the reads are made here.
pub fn build(file: &File) -> Option<GoBuild> {
    let read = |offset, length: u64| {
        let mut bytes = vec![0; length.min(MAX_BYTES) as usize];
        let length = file.read_at(&mut bytes, offset).ok()?;
        bytes.truncate(length);
        Some(bytes)
    };
    let start = read(0, 64)?;
    let (ident, tail) = start.split_at_checked(EI_NIDENT)?;
    let header = FileHeader::parse_tail(parse_ident::<AnyEndian>(ident).ok()?, tail).ok()?;
    let table = read(header.e_shoff, u64::from(header.e_shnum.min(MAX_SECTIONS)) * SECTION_HEADER_BYTES)?;
    let section = SectionHeaderTable::new(header.endianness, header.class, &table)
        .iter()
        .filter(|section| section.sh_type == SHT_PROGBITS && section.sh_flags & u64::from(SHF_WRITE) != 0)
        .find(|section| read(section.sh_offset, MAGIC.len() as u64).is_some_and(|bytes| bytes == MAGIC))?;
    parse(&read(section.sh_offset, section.sh_size)?)
}

fn parse(section: &[u8]) -> Option<GoBuild> {
    let (header, mut rest) = section.split_at_checked(HEADER_BYTES)?;
    (header[MAGIC.len() + 1] & INLINE != 0).then_some(())?;
    let mut string = || {
        let length = prost::decode_length_delimiter(&mut rest).ok()?;
        rest.split_off(..length)
    };
    let (go, modules) = (str::from_utf8(string()?).ok()?, string().unwrap_or_default());
    let modules = modules.get(MARKER_BYTES..modules.len().saturating_sub(MARKER_BYTES)).unwrap_or_default();
    let modules = String::from_utf8_lossy(modules);
    let field = |start| modules.lines().find_map(|line| line.strip_prefix(start));
    // Most releases get their version from the linker. Its other flags stay out, because they can hold keys.
    let linked = field("build\t-ldflags=").and_then(|flags| {
        let mut settings = flags.split([' ', '"', '\'']).filter_map(|word| word.rsplit_once('='));
        settings
            .find(|(name, _)| {
                name.ends_with(".version")
                    || (name.ends_with("Version") && !name.to_lowercase().ends_with("goversion"))
            })
            .map(|(_, value)| value)
    });
    let of_module = field("mod\t").and_then(|line| line.split('\t').nth(1));
    Some(GoBuild {
        go: word(go)?,
        module: field("path\t").and_then(word),
        version: linked.and_then(word).or_else(|| of_module.and_then(word)),
        revision: field("build\tvcs.revision=").and_then(word),
    })
}

/// This also turns away `(devel)`, which stands for no version.
fn word(text: &str) -> Option<Text> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-+/~".contains(&byte));
    (is_plain && (1..=MAX_WORD_BYTES).contains(&text.len())).then(|| text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn section(modules: &str) -> Vec<u8> {
        let mut bytes = [MAGIC, &[8, INLINE], &[0; 16], b"\x08go1.22.1"].concat();
        prost::encode_length_delimiter(modules.len() + 2 * MARKER_BYTES, &mut bytes).unwrap();
        [&bytes, [0xf9; MARKER_BYTES].as_slice(), modules.as_bytes(), &[0xf9; MARKER_BYTES]].concat()
    }

    #[test]
    fn the_version_comes_from_the_linker_or_else_the_module() {
        let version = |modules| parse(&section(modules)).unwrap().version;
        assert_eq!(version("mod\ta.io/fs\tv1.2.0\th1:x\n"), Some("v1.2.0".into()));
        assert_eq!(version("mod\ta.io/fs\t(devel)\t\n"), None);
        let bytes = section(
            "path\ta.io/fs\nmod\ta.io/fs\t(devel)\t\nbuild\t-ldflags=\"-s -X main.key=k -X a.io/fs.Version=v3\"\n\
             build\tvcs.revision=0f6d\n",
        );
        let [module, version, revision] = ["a.io/fs", "v3", "0f6d"].map(|text| Some(text.into()));
        assert_eq!(parse(&bytes), Some(GoBuild { go: "go1.22.1".into(), module, version, revision }));
        assert!((0..bytes.len()).all(|end| parse(&bytes[..end]).is_none_or(|cut| cut.version.is_none())));
    }

    #[test]
    fn another_executable_has_no_build_information() {
        assert_eq!(build(&File::open("/proc/self/exe").unwrap()), None);
    }
}
