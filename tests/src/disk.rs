//! Creates loop devices with ext4 on them. The kernel frees the devices when their node ends.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::action::Argument;
use crate::{Action, Fuse, Node, call, syscall, wait};

const LOOP_CTL_GET_FREE: u32 = 0x4c82;
const LOOP_CONFIGURE: u32 = 0x4c0a;
const LO_FLAGS_AUTOCLEAR: u32 = 4;
const FIFREEZE: u32 = 0xc004_5877;
const FITHAW: u32 = 0xc004_5878;
const IMAGE_BYTES: u64 = 64 << 20;

pub struct Disk {
    /// The kernel's name for the device, such as `loop3`.
    pub name: String,
    pub device: PathBuf,
}

impl Disk {
    pub fn in_memory(node: &Node) -> Result<Disk> {
        Disk::in_directory(node, &node.directory("disk")?)
    }

    pub fn in_directory(node: &Node, directory: &Path) -> Result<Disk> {
        format(node, &directory.join("image"))?;
        Disk::attach(node, &directory.join("image"))
    }

    /// Creates a disk that is as slow or as stuck as the FUSE daemon behind it.
    pub fn on_fuse(node: &Node, fuse: &Fuse) -> Result<Disk> {
        format(node, &fuse.backing.join("image"))?;
        Disk::attach(node, &fuse.path.join("image"))
    }

    pub fn mount(&self, node: &Node, target: &Path) -> Result<()> {
        node.init().run(self.mounting(target)).map(drop)
    }

    pub fn mounting(&self, target: &Path) -> Action {
        call::mount(&self.device, target, "ext4", 0, "")
    }

    /// Freezes this disk's filesystem, mounted on `path`, and returns the action with which PID 1 thaws it.
    pub fn freeze(&self, node: &Node, path: &Path) -> Result<Action> {
        // Without this check, a failed mount would make the test freeze the filesystem beneath it.
        let minor = node.mounted_minor(path)?.context("nothing is mounted there")?;
        ensure!(self.name == format!("loop{minor}"), "{} is not mounted there", self.name);
        let root = node.init().run(call::open(path, libc::O_RDONLY))?;
        let thaw = syscall!(libc::SYS_ioctl, root, FITHAW, 0);
        node.defer(thaw.clone())?;
        node.init().run(syscall!(libc::SYS_ioctl, root, FIFREEZE, 0))?;
        Ok(thaw)
    }

    /// Attaches an image as it is, without formatting it.
    pub fn attach(node: &Node, image: &Path) -> Result<Disk> {
        let init = node.init();
        let control = init.run(call::open(Path::new("/dev/loop-control"), libc::O_RDWR))?;
        let image = init.run(call::open(image, libc::O_RDWR))?;
        let disk = wait::for_some("a loop device is free", || {
            let name = format!("loop{}", init.run(syscall!(libc::SYS_ioctl, control, LOOP_CTL_GET_FREE))?);
            let device = Path::new("/dev").join(&name);
            // PID 1 keeps this open, and the device clears itself at the last close.
            let descriptor = init.run(call::open(&device, libc::O_RDWR))?;
            init.start(syscall!(libc::SYS_ioctl, descriptor, LOOP_CONFIGURE, loop_config(image)))?;
            match init.outcome()? {
                Ok(_) => Ok(Some(Disk { name, device })),
                // Another test took the device first.
                Err(libc::EBUSY) => init.run(call::close(descriptor)).map(|_| None),
                Err(errno) => Err(std::io::Error::from_raw_os_error(errno)).context("LOOP_CONFIGURE"),
            }
        })?;
        init.run(call::close(image).then(call::close(control)))?;
        Ok(disk)
    }
}

/// Builds a `struct loop_config` with only `fd` and `info.lo_flags` set.
fn loop_config(image: i64) -> Argument {
    let mut config = vec![0; 304];
    config[..4].copy_from_slice(&(image as u32).to_ne_bytes());
    config[60..64].copy_from_slice(&LO_FLAGS_AUTOCLEAR.to_ne_bytes());
    Argument::Bytes(config)
}

fn format(node: &Node, image: &Path) -> Result<()> {
    File::create(node.outside(image))?.set_len(IMAGE_BYTES)?;
    let mut mkfs = Node::command("mkfs.ext4");
    // Lazy initialisation would go on in the background, and look like progress.
    mkfs.args(["-q", "-b", "4096", "-E", "lazy_itable_init=0,lazy_journal_init=0"]).arg(image);
    node.spawn(mkfs)?.succeed().map(drop)
}
