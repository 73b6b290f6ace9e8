//! Holds the back ends, and finds the one that a filesystem or a server belongs to.

use super::{reader::Reader, rules::Rules};
use crate::{
    catalog::{Catalog, Description},
    kernel::{Choices, Inspector, StackReader, Superblock, one_line},
    model::Text,
};
use anyhow::{Result, anyhow};

#[derive(Clone, Copy)]
pub struct Backend {
    pub description: &'static Description,
    /// This function makes the reader, and attaches any probes of the back end's own.
    pub reader: fn(&mut Inspector, &Choices) -> Result<Box<dyn Reader>>,
    pub rules: &'static dyn Rules,
}

impl Backend {
    /// Makes a back end whose waits are known by their stacks alone.
    pub const fn described(description: &'static Description) -> Self {
        Self { description, reader: |_, _| Ok(Box::new(())), rules: &() }
    }
}

pub struct Backends {
    all: Vec<Backend>,
    pub catalog: Catalog,
}

impl Backends {
    pub fn new(all: &[Backend]) -> Self {
        Self { all: all.to_vec(), catalog: Catalog(all.iter().map(|each| each.description).collect()) }
    }

    pub fn all_rules(&self) -> impl Iterator<Item = &'static dyn Rules> {
        self.all.iter().map(|each| each.rules)
    }

    /// An unknown name, such as one from a later release's snapshot, gets only the common rules.
    pub fn rules_named(&self, name: &str) -> &'static dyn Rules {
        self.all.iter().find(|each| each.description.name == name).map_or(&(), |each| each.rules)
    }

    pub fn rules_of(&self, fstype: &Text) -> &'static dyn Rules {
        self.rules_named(self.catalog.of_type(fstype).map_or("", |found| found.name))
    }

    /// Every error is one line that says what to do.
    pub fn open_readers(&self, kernel: &mut Inspector, choices: &Choices) -> Result<Readers> {
        let open = |each: &Backend| Ok((each.description.name, (each.reader)(kernel, choices)?));
        let readers: Result<_> = self.all.iter().map(open).collect();
        readers.map(Readers).map_err(|error| anyhow!("{}", one_line(&error)))
    }
}

pub struct Readers(Vec<(&'static str, Box<dyn Reader>)>);

impl Readers {
    pub fn all(&self) -> impl Iterator<Item = &dyn Reader> {
        self.0.iter().map(|(_, reader)| &**reader)
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Box<dyn Reader>> {
        self.0.iter_mut().map(|(_, reader)| reader)
    }

    pub fn named(&self, name: &str) -> &dyn Reader {
        self.0.iter().find(|(own, _)| *own == name).map_or(&(), |(_, reader)| &**reader)
    }

    pub fn of(&self, superblock: &Superblock) -> &dyn Reader {
        self.named(superblock.backend.map_or("", |backend| backend.name))
    }

    pub fn of_mut(&mut self, superblock: &Superblock) -> Option<&mut Box<dyn Reader>> {
        self.0.iter_mut().find(|(name, _)| superblock.is_of(name)).map(|(_, reader)| reader)
    }

    pub fn of_stacks(&self) -> Vec<(&'static str, &dyn StackReader)> {
        self.0.iter().map(|(name, reader)| (*name, &**reader as &dyn StackReader)).collect()
    }
}
