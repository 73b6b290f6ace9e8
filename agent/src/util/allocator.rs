//! Keeps the allocator from holding on to memory that the agent no longer needs.

pub fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only tunes the allocator. Left alone, that raises this threshold after the first large buffer, and then
    // grows the next by copying.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
    }
}

/// Returns the megabytes that parsing BTF, or a burst of work, took. The allocator would keep them.
pub fn release_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only frees pages that hold no allocation.
    unsafe {
        libc::malloc_trim(0);
    }
}
