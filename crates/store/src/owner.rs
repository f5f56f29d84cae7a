//! Keeps a store in the hands of its owner when another user, such as root under `sudo`, writes to it.
//!
//! The owner can delete a file only from a folder that the owner may write to. So whatever another user
//! makes is handed over, and one who cannot hand it over caches nothing.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::Path;

use crate::layout;

/// The modes of a folder that is shared on purpose: with everybody, or with a group that new files inherit.
const SHARED: [u32; 2] = [0o002, 0o2020];

/// The owner of a store that is not this user's.
#[derive(Debug, Clone, Copy)]
pub struct Owner {
    user: u32,
    group: u32,
    /// The mode of the store's folder.
    mode: u32,
}

#[allow(unsafe_code)]
fn this_user() -> u32 {
    // SAFETY: the call takes no argument, and cannot fail.
    unsafe { libc::geteuid() }
}

fn is_shared(mode: u32) -> bool {
    SHARED.iter().any(|&bits| bits & !mode == 0)
}

/// The mode of a folder, if it is shared on purpose. The sticky bit marks a scratch folder such as /tmp.
pub fn shared_mode(folder: &Path) -> Option<u32> {
    const STICKY: u32 = 0o1000;
    Some(folder.metadata().ok()?.mode()).filter(|&mode| is_shared(mode) && mode & STICKY == 0)
}

impl Owner {
    /// The user who made the store. A store that root makes is for the owner of its folder. None if
    /// that is this user.
    pub fn of(root: &Path) -> Option<Owner> {
        let folder = root.metadata().ok()?;
        let user = match root.join(layout::FORMAT_FILE).metadata() {
            Ok(file) => file.uid(),
            Err(_) if this_user() == 0 => folder.uid(),
            Err(_) => return None,
        };
        // Root can delete anything, and may have made the store in a folder of this user's.
        let is_ours = user == this_user() || (user == 0 && folder.uid() == this_user());
        (!is_ours).then(|| Owner { user, group: folder.gid(), mode: folder.mode() })
    }

    /// Whether the owner will be able to delete what this user makes.
    pub fn can_take_over(self) -> bool {
        this_user() == 0 || is_shared(self.mode)
    }

    /// Gives the owner a new file or folder, or else opens it as far as the store's folder is open.
    pub fn take_over(self, path: &Path) {
        // A file system that knows no owners refuses both, and needs neither.
        if this_user() == 0 {
            let _ = lchown(path, Some(self.user), Some(self.group));
        } else {
            let bits = if path.is_dir() { 0o2777 } else { 0o666 };
            let _ = lchown(path, None, Some(self.group));
            let _ = fs::set_permissions(path, Permissions::from_mode(self.mode & bits));
        }
    }
}
