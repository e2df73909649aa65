use crate::Reason;

/// What the server's folder tells of the run before this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LastRun {
    /// Nothing: this is a first start, or the folder was lost or restored.
    Unknown,
    /// It crashed, or stopped in a way that may have lost leases.
    Crashed,
    /// It saved its leases, in data other than what this run has loaded.
    SavedElsewhere,
    /// It lost nothing.
    Clean,
}

impl LastRun {
    /// A server that only its own machine can reach is most likely somebody's first try, and a lost
    /// folder there takes its holders with it.
    pub fn reason_for_grace(self, others_can_connect: bool) -> Option<Reason> {
        match self {
            Self::Unknown => others_can_connect.then_some(Reason::UnknownStart),
            Self::Crashed => Some(Reason::Restart),
            Self::SavedElsewhere => Some(Reason::DataNotLoaded),
            Self::Clean => None,
        }
    }
}
