//! Runs each target on changed copies of its seeds. The choices are the same in every run.

use super::TARGETS;
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, RngSeed, TestRunner},
};

const TELLING: [&[u8]; 14] = [
    b"\0",
    b"\n",
    b"\x1b[2J",
    b"\x1e",
    b"\xff",
    b"\xff\xff\xff\xff",
    b"/",
    b"/../",
    b",",
    b"=",
    b"\"",
    b"\\",
    b"@",
    b" ",
];

fn holds(name: &str, cases: u32) {
    let target = TARGETS.iter().find(|target| target.name == name).unwrap();
    let seeds = (target.seeds)();
    seeds.iter().for_each(|seed| (target.check)(seed));
    let insert = prop_oneof![vec(any::<u8>(), 0..7), select(&TELLING[..]).prop_map(<[u8]>::to_vec)];
    let changes = vec((any::<Index>(), prop_oneof![Just(None), (0..8_usize).prop_map(Some)], insert), 1..5);
    let config =
        Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&(any::<Index>(), changes), |(seed, changes)| {
        let mut bytes = seed.get(&seeds).clone();
        // With no count, the new bytes replace as many old bytes, which keeps a record's layout.
        for (place, removed, inserted) in changes {
            let start = place.index(bytes.len() + 1);
            bytes.splice(start..bytes.len().min(start + removed.unwrap_or(inserted.len())), inserted);
        }
        (target.check)(&bytes);
        Ok(())
    });
    outcome.unwrap();
}

macro_rules! properties {
    ($($name:ident: $cases:literal,)*) => {
        $(
            #[test]
            fn $name() {
                holds(stringify!($name), $cases);
            }
        )*

        #[test]
        fn every_target_is_run() {
            assert_eq!(TARGETS.map(|target| target.name), [$(stringify!($name)),*]);
        }
    };
}

properties! {
    records: 4000,
    csi: 2000,
    mountinfo: 4000,
    cgroups: 4000,
    paths: 4000,
    redaction: 4000,
    config: 2000,
    journal: 300,
    bundle: 300,
    documents: 600,
}
