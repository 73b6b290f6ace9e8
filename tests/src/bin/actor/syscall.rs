//! Makes raw system calls and memory accesses.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;

use mountwatch_tests::action::Argument;
use rustix::fs::{MemfdFlags, memfd_create};

pub fn make(number: libc::c_long, arguments: &[Argument]) -> io::Result<i64> {
    let mut buffers = Vec::new();
    let mut registers = [0; 6];
    for (register, argument) in registers.iter_mut().zip(arguments) {
        *register = lay_out(argument, &mut buffers)?;
    }
    let [first, second, third, fourth, fifth, sixth] = registers;
    // SAFETY: the buffers outlive the call, and nothing else refers to them. The test that built the call
    // must make them large enough. A mistake could harm only this disposable process.
    match unsafe { libc::syscall(number, first, second, third, fourth, fifth, sixth) } {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

pub fn touch(address: i64) -> u8 {
    // SAFETY: the test passes the address of a readable mapping that it had this process make.
    unsafe { (address as *const u8).read_volatile() }
}

/// Returns the argument's value, and adds the memory that it points to to `buffers`.
fn lay_out(argument: &Argument, buffers: &mut Vec<Vec<u8>>) -> io::Result<i64> {
    let mut bytes = match argument {
        Argument::Number(number) => return Ok(*number),
        Argument::UntouchedText(text) => return map_untouched(&terminated(text)),
        Argument::Text(text) => terminated(text),
        Argument::Bytes(bytes) => bytes.clone(),
        Argument::Buffer(length) => vec![0; *length],
        Argument::Fields(fields) => {
            let values = fields.iter().map(|field| lay_out(field, buffers).map(i64::to_ne_bytes));
            values.collect::<io::Result<Vec<_>>>()?.concat()
        }
    };
    let address = bytes.as_mut_ptr() as i64;
    buffers.push(bytes);
    Ok(address)
}

fn terminated(text: &OsStr) -> Vec<u8> {
    [text.as_bytes(), b"\0"].concat()
}

/// A new mapping of a file has no page table entry until its first fault.
fn map_untouched(bytes: &[u8]) -> io::Result<i64> {
    let mut file = File::from(memfd_create("untouched", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    let (protection, flags, descriptor) = (libc::PROT_READ, libc::MAP_PRIVATE, file.as_raw_fd());
    make(libc::SYS_mmap, &[0.into(), bytes.len().into(), protection.into(), flags.into(), descriptor.into()])
}
