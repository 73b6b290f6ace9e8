//! Attaches to FUSE requests: by tracepoint where there are any, else by kprobe, once the code is loaded.

use super::{
    btf::Types,
    loaded::{attach_raw_tracepoint, program, set_only_value},
    members::AgentField,
    one_line,
    open::FuseChoice,
};
use crate::model::{AttachMethod, Status};
use anyhow::{Context, Result, anyhow, bail};
use aya::{
    Ebpf,
    programs::{KProbe, Program},
};
use mountwatch_ebpf::{layout::MISSING, tables::FuseLayout};

/// Best first. The static ones may be inlined, and the last two miss background requests.
const SENDERS: [&str; 4] =
    ["fuse_dev_queue_req", "queue_request_and_unlock", "request_wait_answer", "__fuse_request_send"];
const ENDER: &str = "fuse_request_end";

pub struct FuseSense {
    choice: FuseChoice,
    /// `None` while the kernel has no FUSE types.
    target: Option<Target>,
}

/// What BTF says about the FUSE code.
struct Target {
    layout: Option<FuseLayout>,
    has_tracepoints: bool,
    senders: Vec<(&'static str, u32)>,
}

impl FuseSense {
    pub fn new(choice: FuseChoice, types: &Types) -> Self {
        let target = types.has("fuse_req").then(|| Target {
            layout: layout(types),
            has_tracepoints: types.has("btf_trace_fuse_request_send")
                && types.has("btf_trace_fuse_request_end"),
            senders: SENDERS
                .iter()
                .filter_map(|name| Some((*name, types.parameter(name, "fuse_req")?)))
                .collect(),
        });
        Self { choice, target }
    }

    pub fn learn(&mut self, types: &Types) {
        *self = Self::new(self.choice, types);
    }

    /// Sets the status. Fails only if a way was named and does not work.
    pub fn attach(&mut self, ebpf: &mut Ebpf, status: &mut Status) -> Result<()> {
        let outcome = match &self.target {
            _ if self.choice == FuseChoice::Off => Ok(AttachMethod::Off),
            Some(target) => target.attach(self.choice, ebpf),
            None if is_registered() => Err(anyhow!(
                "the fuse module has no BTF: use a kernel built with CONFIG_DEBUG_INFO_BTF_MODULES=y"
            )),
            None => Ok(AttachMethod::Waiting),
        };
        status.probes.fuse = *outcome.as_ref().unwrap_or(&AttachMethod::Off);
        outcome.map(drop).or_else(|error| {
            status.degrade("fuse", one_line(&error));
            if self.choice == FuseChoice::Auto { Ok(()) } else { Err(error) }
        })
    }
}

/// Whether the FUSE code is running. A module's BTF appears before it can be probed.
pub fn is_registered() -> bool {
    std::path::Path::new("/sys/fs/fuse").exists()
}

fn layout(types: &Types) -> Option<FuseLayout> {
    let offset = |member: AgentField| {
        types.resolve(&[AgentField::SPECS[member as usize]]).pop().filter(|offset| *offset != MISSING)
    };
    Some(FuseLayout {
        request_owner: offset(AgentField::RequestOwner)?,
        owner_connection: offset(AgentField::OwnerConnection)?,
        connection_device: offset(AgentField::ConnectionDevice)?,
        request_opcode: offset(AgentField::RequestOpcode)?,
        request_node: offset(AgentField::RequestNode)?,
        request_error: offset(AgentField::RequestError)?,
        request_length: offset(AgentField::RequestLength)?,
        reply_length: offset(AgentField::ReplyLength)?,
        send_argument: 0,
        end_argument: types.parameter(ENDER, "fuse_req").unwrap_or(0),
    })
}

impl Target {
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
                // It may never have been loaded.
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

    /// Entry probes only: return probes run out when thousands of threads are stuck in a function.
    fn by_kprobe(&self, ebpf: &mut Ebpf, layout: FuseLayout) -> Result<()> {
        set_only_value(ebpf, "FUSE_LAYOUT", layout)?;
        let end = program::<KProbe>(ebpf, "kprobe_fuse_end")?;
        end.load()
            .and_then(|()| end.attach(ENDER, 0))
            .context("cannot place a kprobe: use a kernel built with CONFIG_KPROBES=y")?;
        program::<KProbe>(ebpf, "kprobe_fuse_send")?.load()?;
        let mut failure = anyhow!("none of {} is in BTF", SENDERS.join(", "));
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
