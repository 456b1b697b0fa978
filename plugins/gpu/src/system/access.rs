//! Whether this user can open a device node, or write in a folder.

use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use stream_executor_sdk::export::c_path;

use super::System;

/// What happens when a device node is opened to read and write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Access {
    /// The node opens.
    Granted,
    /// The node is not there, or a container's device rules hide it.
    Absent,
    /// This user may open the node, but its driver refuses.
    Failed {
        /// The system's words.
        reason: String,
    },
    /// The node is there, and this user may not open it.
    Denied {
        /// The system's words.
        reason: String,
        /// The node's group, as a number. Access depends on the number, not on the group's name.
        group: u32,
        /// The node's permission bits.
        mode: u32,
    },
}

/// A problem of the machine, for the doctor to report.
#[derive(Clone, Debug)]
pub struct Advice {
    /// What is wrong.
    pub message: String,
    /// What to do about it.
    pub fix: String,
}

impl Access {
    /// The message and the fix for a node that is there and does not open.
    pub fn advice(&self, node: &str) -> Option<Advice> {
        let (reason, group, mode) = match self {
            Self::Granted | Self::Absent => return None,
            Self::Failed { reason } => {
                return Some(Advice {
                    message: format!(
                        "{node} does not open, although this user may open it: {reason}"
                    ),
                    fix: "`sudo dmesg` shows in the kernel's log why the driver refuses".to_owned(),
                });
            }
            Self::Denied { reason, group, mode } => (reason, group, mode),
        };
        let rule = if mode & 0o060 == 0o060 {
            String::new()
        } else {
            format!("`sudo chmod g+rw {node}`, then ")
        };
        Some(Advice {
            message: format!(
                "{node} (group {group}, mode {mode:03o}) does not open for this user: {reason}"
            ),
            fix: format!(
                "{rule}`sudo usermod -aG {group} $USER` and log in again; in a container, add `--group-add {group}`"
            ),
        })
    }
}

impl System<'_> {
    /// Opens a device node, and closes it again.
    pub fn access(&self, node: &str) -> Access {
        let path = self.path(node);
        let opened =
            File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&path);
        let Err(error) = opened else { return Access::Granted };
        let Ok(node) = path.metadata() else { return Access::Absent };
        let reason = error.to_string();
        match error.raw_os_error() {
            Some(libc::EPERM) => Access::Absent,
            Some(libc::EACCES | libc::EROFS) => {
                Access::Denied { reason, group: node.gid(), mode: node.mode() & 0o777 }
            }
            _ => Access::Failed { reason },
        }
    }

    /// Whether this user could write in a folder from [`Self::path`], after making it if need be.
    pub fn can_write(&self, folder: &Path) -> bool {
        folder.ancestors().find(|ancestor| ancestor.exists()).is_some_and(|nearest| {
            // SAFETY: the call only reads the string.
            nearest.is_dir()
                && unsafe { libc::access(c_path(nearest).as_ptr(), libc::W_OK | libc::X_OK) } == 0
        })
    }
}
