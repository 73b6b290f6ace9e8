//! Tests that stage faults on a throwaway node, and so can run on a developer's machine as well as in a guest.

mod staging;
