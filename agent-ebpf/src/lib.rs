//! Defines what the probes and the agent share: record formats, map values, kernel offsets and the CSI filter.

#![no_std]

/// Declares C structs that the probes and the agent exchange as plain bytes.
macro_rules! plain {
    ($($(#[$doc:meta])* pub struct $name:ident $body:tt)*) => {$(
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy)]
        #[cfg_attr(feature = "user", derive(Debug, bytemuck::Pod, bytemuck::Zeroable))]
        pub struct $name $body

        #[cfg(feature = "user")]
        // SAFETY: the derive of `bytemuck::Pod` proves that there is no padding and no invalid value.
        unsafe impl aya::Pod for $name {}
    )*};
}

pub mod csi;
pub mod layout;
pub mod records;
pub mod replies;
pub mod tables;
