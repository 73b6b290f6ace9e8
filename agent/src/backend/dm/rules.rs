//! Explains a mapped device that is suspended.

use crate::{
    backend::api::{Case, Explanation, Rule, Rules, Step},
    diagnose::{remedies, rules::block, words},
    model::{Cause, Device, Note, Root, Snapshot, snapshot::BlockDevice},
};

static SUSPENDED: Rule = Rule { cause: Cause::DeviceStalled, explain: suspended };

pub struct MapperRules;

impl Rules for MapperRules {
    fn device<'a>(&self, _snapshot: &'a Snapshot, device: Device, block: &'a BlockDevice) -> Step<'a> {
        if block.suspended { Step::Cause(SUSPENDED.at(Root::BlockDevice(device))) } else { Step::NotMine }
    }
}

fn suspended(case: &Case) -> Option<Explanation> {
    let (snapshot, (device, found)) = (case.snapshot, case.device()?);
    let name = found.mapping.as_ref().unwrap_or(&found.name).quoted();
    let look =
        "See whether a snapshot or a table change is still under way. It resumes the device when it ends.";
    let resume =
        remedies::on_node(snapshot, format!("dmsetup resume -- {name}"), "If none is, resume the device.");
    let mut explanation = block::basis(found);
    explanation.evidence.insert(0, Note::new("device-state", "device-mapper has it suspended"));
    Some(Explanation {
        summary: format!(
            "Device {} is suspended. {}.",
            words::device(snapshot, device),
            words::who_waits(case)
        ),
        remedy: vec![
            remedies::on_node(snapshot, format!("dmsetup info -- {name}"), look),
            resume.risking("It breaks a snapshot or a table change that is still being made."),
        ],
        ..explanation
    })
}
