//! Attaches the probes for FUSE requests once the FUSE code is loaded. Tracepoints are preferred to kprobes.

use super::members::{FuseField, NAME};
use crate::{
    kernel::{FuseChoice, Inspector, Memory, attach_raw_tracepoint, one_line, program, set_only_value},
    model::AttachMethod,
};
use anyhow::{Context, Result, anyhow, bail};
use aya::{
    Ebpf,
    programs::{KProbe, Program},
};
use mountwatch_ebpf::tables::FuseLayout;

/// The best function comes first. The static functions may be inlined, and the last two miss background requests.
const SENDERS: [(&str, FuseField); 4] = [
    ("fuse_dev_queue_req", FuseField::QueueArgument),
    ("queue_request_and_unlock", FuseField::OldQueueArgument),
    ("request_wait_answer", FuseField::WaitArgument),
    ("__fuse_request_send", FuseField::SendArgument),
];
const ENDER: &str = "fuse_request_end";

/// BTF gives these facts about the FUSE code.
struct Target {
    layout: Option<FuseLayout>,
    has_tracepoints: bool,
    senders: Vec<(&'static str, u32)>,
}

/// Attaches the probes and sets the status. This fails only if the user named an attach method that does not work.
pub fn attach(choice: FuseChoice, kernel: &mut Inspector) -> Result<()> {
    let outcome = match Target::find(&kernel.memory) {
        _ if choice == FuseChoice::Off => Ok(AttachMethod::Off),
        Some(target) => target.attach(choice, &mut kernel.probes()),
        None if kernel.has_module(NAME) => Err(anyhow!(
            "the fuse module has no BTF: use a kernel built with CONFIG_DEBUG_INFO_BTF_MODULES=y"
        )),
        None => Ok(AttachMethod::Waiting),
    };
    kernel.status.probes.fuse = *outcome.as_ref().unwrap_or(&AttachMethod::Off);
    outcome.map(drop).or_else(|error| {
        kernel.status.degrade(NAME, one_line(&error));
        if choice == FuseChoice::Auto { Ok(()) } else { Err(error) }
    })
}

pub fn sees_replies(kernel: &Inspector) -> bool {
    matches!(kernel.status.probes.fuse, AttachMethod::Tracepoint | AttachMethod::Kprobe)
}

fn number(memory: &Memory, member: FuseField) -> Option<u32> {
    memory.offset(member)?.try_into().ok()
}

fn layout(memory: &Memory) -> Option<FuseLayout> {
    let offset = |member| number(memory, member);
    Some(FuseLayout {
        request_owner: offset(FuseField::RequestOwner)?,
        owner_connection: offset(FuseField::OwnerConnection)?,
        connection_device: offset(FuseField::ConnectionDevice)?,
        request_opcode: offset(FuseField::RequestOpcode)?,
        request_node: offset(FuseField::RequestNode)?,
        request_error: offset(FuseField::RequestError)?,
        request_length: offset(FuseField::RequestLength)?,
        reply_length: offset(FuseField::ReplyLength)?,
        send_argument: 0,
        end_argument: offset(FuseField::EndArgument).unwrap_or(0),
    })
}

impl Target {
    /// Returns `None` while the kernel has no FUSE types.
    fn find(memory: &Memory) -> Option<Self> {
        let has = |member| memory.offset(member).is_some();
        has(FuseField::HasRequests).then(|| Self {
            layout: layout(memory),
            has_tracepoints: has(FuseField::HasSendTracepoint) && has(FuseField::HasEndTracepoint),
            senders: SENDERS
                .iter()
                .filter_map(|(name, argument)| Some((*name, number(memory, *argument)?)))
                .collect(),
        })
    }

    fn attach(&self, choice: FuseChoice, ebpf: &mut Ebpf) -> Result<AttachMethod> {
        let layout = self
            .layout
            .context("this kernel's FUSE structures are not understood; please report `uname -r`")?;
        if choice != FuseChoice::Kprobe {
            match self.by_tracepoint(ebpf, layout) {
                Ok(()) => return Ok(AttachMethod::Tracepoint),
                Err(error) if choice == FuseChoice::Tracepoint => return Err(error),
                Err(error) => log::info!("FUSE requests: using kprobes, because {}", one_line(&error)),
            }
            if let Some(Program::RawTracePoint(end)) = ebpf.program_mut("tp_fuse_end") {
                // The program may never have been loaded.
                let _ = end.unload();
            }
        }
        self.by_kprobe(ebpf, layout).map(|()| AttachMethod::Kprobe)
    }

    fn by_tracepoint(&self, ebpf: &mut Ebpf, layout: FuseLayout) -> Result<()> {
        if !self.has_tracepoints {
            bail!("the kernel has no FUSE tracepoints");
        }
        set_only_value(ebpf, "FUSE_LAYOUT", layout)?;
        attach_raw_tracepoint(ebpf, "tp_fuse_end", "fuse_request_end")?;
        attach_raw_tracepoint(ebpf, "tp_fuse_send", "fuse_request_send")
    }

    /// This uses only entry probes, because return probes run out when thousands of threads are stuck in a function.
    fn by_kprobe(&self, ebpf: &mut Ebpf, layout: FuseLayout) -> Result<()> {
        set_only_value(ebpf, "FUSE_LAYOUT", layout)?;
        let end = program::<KProbe>(ebpf, "kprobe_fuse_end")?;
        end.load()
            .and_then(|()| end.attach(ENDER, 0))
            .context("cannot place a kprobe: use a kernel built with CONFIG_KPROBES=y")?;
        program::<KProbe>(ebpf, "kprobe_fuse_send")?.load()?;
        let mut failure = anyhow!("none of {} is in BTF", SENDERS.map(|(name, _)| name).join(", "));
        for (function, send_argument) in self.senders.iter().copied() {
            set_only_value(ebpf, "FUSE_LAYOUT", FuseLayout { send_argument, ..layout })?;
            match program::<KProbe>(ebpf, "kprobe_fuse_send")?.attach(function, 0) {
                Ok(_) => return Ok(()),
                Err(error) => {
                    failure = anyhow!(error).context(format!("cannot place a kprobe on {function}"))
                }
            }
        }
        Err(failure)
    }
}
