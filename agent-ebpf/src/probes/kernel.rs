//! Reads kernel memory at the offsets that the agent found in BTF.

use aya_ebpf::helpers::{bpf_probe_read_kernel, generated};
use core::ffi::c_void;
use mountwatch_ebpf::layout::{ProbeField, ProbeOffsets};

#[unsafe(no_mangle)]
static OFFSETS: ProbeOffsets = [0; ProbeField::SPECS.len()];

#[inline(always)]
pub fn offset(member: ProbeField) -> u64 {
    // SAFETY: this is a plain static. The read is volatile because the agent sets the value before loading.
    u64::from(unsafe { (&raw const OFFSETS[member as usize]).read_volatile() })
}

/// Reads an integer, or zero if the address is bad. A read through zero gives zero again, so a chain of reads
/// needs no branches.
#[inline(always)]
pub fn read<T: Default + Copy>(address: u64) -> T {
    let mut value = core::mem::MaybeUninit::<T>::uninit();
    // SAFETY: the helper checks the source, and fills the destination with zeros if it fails.
    unsafe {
        generated::bpf_probe_read_kernel(
            value.as_mut_ptr().cast(),
            size_of::<T>() as u32,
            address as *const _,
        );
        value.assume_init()
    }
}

#[inline(always)]
pub fn word(base: u64, member: ProbeField) -> u64 {
    read(base + offset(member))
}

#[inline(always)]
pub fn int(base: u64, member: ProbeField) -> u32 {
    read(base + offset(member))
}

#[inline(always)]
pub fn comm(task: u64) -> [u8; 16] {
    // SAFETY: the helper checks the address.
    unsafe { bpf_probe_read_kernel((task + offset(ProbeField::TaskComm)) as *const [u8; 16]) }
        .unwrap_or_default()
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { generated::bpf_ktime_get_ns() }
}

/// Reads word `index` of a program's context. The verifier refuses the program if there is no such word.
#[inline(always)]
pub fn context_word(context: *mut c_void, index: usize) -> u64 {
    // SAFETY: the verifier checks every access to the context.
    unsafe { context.cast::<u64>().add(index).read_volatile() }
}

/// Turns a typed pointer into a plain number, because the verifier allows little arithmetic on typed
/// pointers.
#[inline(always)]
pub fn as_number(pointer: u64, slot: &mut u64) -> u64 {
    // SAFETY: `slot` is a live reference.
    unsafe { core::ptr::write_volatile(slot, pointer) };
    read(core::ptr::from_mut(slot) as u64)
}

/// Reads argument `index` of a syscall from the registers that were passed to the syscall's wrapper.
#[inline(always)]
pub fn syscall_argument(registers: u64, index: usize) -> u64 {
    // `struct pt_regs` starts with the user ABI's register block on both architectures.
    const SLOTS: [u64; 5] =
        if cfg!(bpf_target_arch = "x86_64") { [14, 13, 12, 7, 9] } else { [0, 1, 2, 3, 4] };
    read(registers + 8 * SLOTS[index])
}

/// Declares a program. Aya's macros cannot be used from inside another macro's loop, nor for iterators.
macro_rules! program {
    ($section:literal, $name:ident, |$context:ident| $body:expr) => {
        #[unsafe(no_mangle)]
        #[unsafe(link_section = $section)]
        fn $name($context: *mut core::ffi::c_void) -> u32 {
            let _ = $body;
            0
        }
    };
}
pub(crate) use program;

/// Declares a tracepoint and an fentry program for a syscall. `$body` gets the first `$count` arguments.
macro_rules! syscall_entry {
    ($tracepoint:ident, $fentry:ident, $count:literal, |$args:ident| $body:expr) => {
        $crate::kernel::program!("tracepoint", $tracepoint, |context| {
            // A syscall tracepoint's arguments follow two words of header.
            let $args = $crate::kernel::first::<$count>(|n| $crate::kernel::context_word(context, 2 + n));
            $body
        });
        $crate::kernel::program!("fentry", $fentry, |context| {
            let registers = $crate::kernel::context_word(context, 0);
            let $args = $crate::kernel::first::<$count>(|n| $crate::kernel::syscall_argument(registers, n));
            $body
        });
    };
}
pub(crate) use syscall_entry;

#[inline(always)]
pub fn first<const COUNT: usize>(argument: impl Fn(usize) -> u64) -> [u64; 5] {
    let get = |n| if n < COUNT { argument(n) } else { 0 };
    [get(0), get(1), get(2), get(3), get(4)]
}
