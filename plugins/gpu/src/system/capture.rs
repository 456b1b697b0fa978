//! Writes a copy of what the doctor reads.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use super::located::ELF_HEADER_BYTES;
use super::{Access, Located, System, file_name};

/// A copy of a machine's files that is being written.
#[derive(Debug)]
pub struct Capture<'a> {
    /// The machine that is copied.
    pub from: System<'a>,
    pub(crate) to: System<'a>,
}

impl Capture<'_> {
    /// Where the machine's `path` is in the copy. Its folder is created.
    fn place(&self, path: impl AsRef<Path>) -> io::Result<PathBuf> {
        let path = self.to.path(path);
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder)?;
        }
        Ok(path)
    }

    /// Writes a file of the copy.
    pub fn write(&self, path: impl AsRef<Path>, text: &str) -> io::Result<()> {
        fs::write(self.place(path)?, text)
    }

    /// Copies a small text file, if the machine has it.
    pub fn file(&self, path: impl AsRef<Path>) -> io::Result<()> {
        self.from.read(&path).map_or(Ok(()), |text| self.write(&path, &(text + "\n")))
    }

    /// Writes a plain file that opens, or does not, as the device node does for this user.
    pub fn node(&self, node: &str) -> io::Result<()> {
        let mode = match self.from.access(node) {
            Access::Absent => return Ok(()),
            // Nobody can open a folder to write to it.
            Access::Failed { .. } => return fs::create_dir_all(self.to.path(node)),
            Access::Granted => 0o666,
            Access::Denied { .. } => 0o444,
        };
        self.write(node, "")?;
        fs::set_permissions(self.to.path(node), fs::Permissions::from_mode(mode))
    }

    /// Copies the entries of a vendor's cards on the PCI bus.
    pub fn cards(&self, vendor: u32) -> io::Result<()> {
        for card in self.from.cards(vendor) {
            let folder = card.folder();
            for name in ["vendor", "class", "device"] {
                self.file(folder.join(name))?;
            }
            if let Some(driver) = card.driver {
                symlink(driver, self.place(folder.join("driver"))?)?;
            }
        }
        Ok(())
    }

    /// Writes an empty file with the names of `library` into `folder`. The library's real path is
    /// left out, since it may name the user.
    pub fn library(&self, library: &Located, folder: &str) -> io::Result<()> {
        self.library_named(&file_name(&library.path), &library.full_name(), folder)?;
        if library.damage(&self.from).is_some() {
            // A longer file is no placeholder, and so is reported again.
            self.write(Path::new(folder).join(library.full_name()), &"?".repeat(ELF_HEADER_BYTES))?;
        }
        Ok(())
    }

    /// Writes an empty file named `full` into `folder`, with `soname` as a link to it.
    pub fn library_named(&self, soname: &str, full: &str, folder: &str) -> io::Result<()> {
        self.write(Path::new(folder).join(full), "")?;
        if soname == full {
            Ok(())
        } else {
            symlink(full, self.place(Path::new(folder).join(soname))?)
        }
    }

    /// Writes the variables that `is_relevant` accepts to the file `{platform}.env`. A GPU's serial
    /// number in a value is left out.
    pub fn variables(&self, platform: &str, is_relevant: impl Fn(&str) -> bool) -> io::Result<()> {
        let all = env::vars_os().map(|(name, value)| {
            (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned())
        });
        let lines = all.filter(|(name, _)| is_relevant(name)).map(|(name, value)| {
            let entries: Vec<_> = value
                .split(',')
                .map(|entry| if entry.len() > 12 { "UUID" } else { entry })
                .collect();
            format!("{name}={}\n", entries.join(","))
        });
        self.write(format!("/{platform}.env"), &lines.collect::<String>())
    }
}
