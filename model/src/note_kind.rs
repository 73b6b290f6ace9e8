//! The kinds of note that change what the agent does or draws. Every other kind is only a label.

use super::Note;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoteKind {
    Caller,
    Failure,
    FuseDaemon,
    MountTable,
    NetworkNamespace,
    /// The note says how the stuck work ended, while the incident is quiet.
    Outcome,
    Pod,
    /// The note counts repeated attempts, so a restarted agent needs longer to find the fault again.
    Retries,
    Thread,
    Timeline,
}

impl NoteKind {
    pub const ALL: [Self; 10] = [
        Self::Caller,
        Self::Failure,
        Self::FuseDaemon,
        Self::MountTable,
        Self::NetworkNamespace,
        Self::Outcome,
        Self::Pod,
        Self::Retries,
        Self::Thread,
        Self::Timeline,
    ];

    /// Returns the released name, which JSON and the journal hold in `kind`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Caller => "caller",
            Self::Failure => "failure",
            Self::FuseDaemon => "fuse-daemon",
            Self::MountTable => "mount-table",
            Self::NetworkNamespace => "network-namespace",
            Self::Outcome => "outcome",
            Self::Pod => "pod",
            Self::Retries => "retries",
            Self::Thread => "thread",
            Self::Timeline => "timeline",
        }
    }

    /// Returns `None` if the note's kind is only a label.
    pub fn of(note: &Note) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.marks(note))
    }

    pub fn marks(self, note: &Note) -> bool {
        note.kind == self.name()
    }

    pub fn note(self, text: impl Into<String>) -> Note {
        Note::new(self.name(), text)
    }
}
