//! The ways in which a process can keep a mount busy. Each leaves exactly one reference to the mount.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use mountwatch_tests::action::Argument;
use mountwatch_tests::{Action, Actor, call, syscall};

pub type Hold = fn(holder: &Actor, volume: &Path) -> Result<()>;

pub fn open_file(holder: &Actor, volume: &Path) -> Result<()> {
    open(holder, volume).map(drop)
}

pub fn path_descriptor(holder: &Actor, volume: &Path) -> Result<()> {
    holder.run(call::open(volume, libc::O_PATH)).map(drop)
}

pub fn file_of_one_thread(holder: &Actor, volume: &Path) -> Result<()> {
    let open_privately = call::unshare(libc::CLONE_FILES).then(call::create(&volume.join("file")));
    holder.run(open_privately.then(Action::Sleep(Duration::from_secs(3600))).on_threads(1))?;
    holder.wait_blocked_in("nanosleep")
}

pub fn working_directory(holder: &Actor, volume: &Path) -> Result<()> {
    holder.run(call::chdir(volume)).map(drop)
}

pub fn root_directory(holder: &Actor, volume: &Path) -> Result<()> {
    holder.run(syscall!(libc::SYS_chroot, volume)).map(drop)
}

pub fn mapping(holder: &Actor, volume: &Path) -> Result<()> {
    let file = open(holder, volume)?;
    holder.run(call::map_page(libc::MAP_SHARED, file).then(call::close(file))).map(drop)
}

pub fn bound_socket(holder: &Actor, volume: &Path) -> Result<()> {
    // A volume's path is too long for a socket's address.
    holder.run(call::chdir(volume))?;
    bind_socket(holder, b"socket")?;
    holder.run(call::chdir(Path::new("/"))).map(drop)
}

pub fn descriptor_in_flight(holder: &Actor, volume: &Path) -> Result<()> {
    const CONTROL_LENGTH: usize = size_of::<libc::cmsghdr>() + size_of::<i32>();
    let abstract_name = format!("\0{}", holder.name);
    let (socket, file) = (bind_socket(holder, abstract_name.as_bytes())?, open(holder, volume)?);
    let (address, address_length) = socket_address(abstract_name.as_bytes());
    let rights = [libc::SOL_SOCKET, libc::SCM_RIGHTS, file as i32].map(i32::to_ne_bytes).concat();
    let control = Argument::Bytes([&CONTROL_LENGTH.to_ne_bytes()[..], &rights].concat());
    // A `struct msghdr` with no data, from the socket to itself.
    let message =
        [address, address_length.into(), 0.into(), 0.into(), control, CONTROL_LENGTH.into(), 0.into()];
    let send = syscall!(libc::SYS_sendmsg, socket, Argument::Fields(message.into()), 0);
    holder.run(send.then(call::close(file))).map(drop)
}

pub fn registered_with_io_uring(holder: &Actor, volume: &Path) -> Result<()> {
    const PARAMETERS_BYTES: usize = 120;
    const IORING_REGISTER_FILES: u32 = 2;
    let ring = holder.run(syscall!(libc::SYS_io_uring_setup, 1, Argument::Buffer(PARAMETERS_BYTES)))?;
    let file = open(holder, volume)?;
    let files = Argument::Bytes((file as i32).to_ne_bytes().into());
    let register = syscall!(libc::SYS_io_uring_register, ring, IORING_REGISTER_FILES, files, 1);
    holder.run(register.then(call::close(file))).map(drop)
}

/// The node's unmount would propagate to this copy, and so fails while the copy is in use.
pub fn propagated_copy(holder: &Actor, volume: &Path) -> Result<()> {
    holder
        .run(call::unshare(libc::CLONE_NEWNS).then(call::set_propagation(Path::new("/"), libc::MS_SLAVE)))?;
    open_file(holder, volume)
}

fn open(holder: &Actor, volume: &Path) -> Result<i64> {
    holder.run(call::create(&volume.join("file")))
}

fn bind_socket(holder: &Actor, name: &[u8]) -> Result<i64> {
    let socket = holder.run(syscall!(libc::SYS_socket, libc::AF_UNIX, libc::SOCK_DGRAM, 0))?;
    let (address, length) = socket_address(name);
    holder.run(syscall!(libc::SYS_bind, socket, address, length))?;
    Ok(socket)
}

fn socket_address(name: &[u8]) -> (Argument, usize) {
    let address = [&(libc::AF_UNIX as u16).to_ne_bytes(), name].concat();
    let length = address.len();
    (Argument::Bytes(address), length)
}
