//! Dispatches as plain data, and the compiled list of them that each step replays.
//!
//! `E`, the extent, is whatever the grids follow from one replay to the next, such as the number of rows.

use std::sync::Arc;

use super::compiler::Pipeline;
use super::overlap::{Access, groups};
use super::shader::{Binding, Library};
use super::{Buffer, Collective, Gpu, Replacements, Variant};
use crate::{Error, Result};

type Grid<E> = Box<dyn Fn(&E) -> [u32; 3] + Send + Sync>;

/// Lays `groups` workgroups over two axes, since one holds only 65,535. `shaders/lib/grid.wgsl` undoes it.
pub fn folded(groups: u32) -> [u32; 3] {
    let folds = groups.div_ceil(65_535).max(1);
    [groups.div_ceil(folds), folds, 1]
}

/// One launch of a kernel: its variant, its buffers and its grid.
pub struct Dispatch<E> {
    /// The dispatch's name in a profile.
    pub label: String,
    pub variant: Variant,
    buffers: Vec<(&'static str, Buffer)>,
    grid: Grid<E>,
    weight_bytes: u64,
}

impl<E> Dispatch<E> {
    /// A grid with no workgroups skips the dispatch.
    pub fn new(variant: Variant, grid: impl Fn(&E) -> [u32; 3] + Send + Sync + 'static) -> Self {
        Self { label: variant.file.to_owned(), variant, buffers: Vec::new(), grid: Box::new(grid), weight_bytes: 0 }
    }

    /// Offers a buffer, if there is one, to the shader's variable of that name. A variant need not use it.
    pub fn bind<'a>(mut self, name: &'static str, buffer: impl Into<Option<&'a Buffer>>) -> Self {
        self.buffers.extend(buffer.into().map(|buffer| (name, buffer.clone())));
        self
    }

    /// Tells the profile which weights the dispatch reads, and their size in bytes.
    pub fn reading(self, what: &str, weight_bytes: u64) -> Self {
        Self { label: format!("{} {what}", self.label), weight_bytes, ..self }
    }

    /// Replaces the grid with what `change` makes of it.
    pub fn map_grid(self, change: impl Fn([u32; 3]) -> [u32; 3] + Send + Sync + 'static) -> Self
    where
        E: 'static,
    {
        let grid = self.grid;
        Self { grid: Box::new(move |extent| change(grid(extent))), ..self }
    }

    /// Returns the grid for `extent`, or `None` if the dispatch is skipped.
    pub fn grid(&self, extent: &E) -> Option<[u32; 3]> {
        Some((self.grid)(extent)).filter(|grid| !grid.contains(&0))
    }
}

/// A list of dispatches with their pipelines and bind groups, in the order in which they are encoded.
pub struct Plan<E> {
    pub(super) entries: Vec<Entry<E>>,
    pub(super) collectives: Vec<PlannedCollective<E>>,
}

/// A collective, which cuts its plan into segments.
pub struct PlannedCollective<E> {
    /// The number of dispatches before it.
    pub position: usize,
    pub collective: Collective,
    /// This gives the number of rows that are exchanged.
    pub rows: fn(&E) -> u32,
}

pub(super) struct Entry<E> {
    pub dispatch: Dispatch<E>,
    pub pipeline: Arc<Pipeline>,
    pub bind_group: wgpu::BindGroup,
    /// The buffers that the entries concurrent with this one read. They must be made readable before this one starts.
    pub early_reads: Vec<wgpu::Buffer>,
}

impl<E> Entry<E> {
    fn new(gpu: &Gpu, library: Library, dispatch: Dispatch<E>) -> Result<(Self, Access<wgpu::Buffer>)> {
        let pipeline = gpu.pipeline(library, &dispatch.variant)?;
        let (bind_group, access) = Self::bind(gpu, &pipeline, &dispatch)?;
        Ok((Self { dispatch, pipeline, bind_group, early_reads: Vec::new() }, access))
    }

    fn bind(gpu: &Gpu, pipeline: &Pipeline, dispatch: &Dispatch<E>) -> Result<(wgpu::BindGroup, Access<wgpu::Buffer>)> {
        let fault = |problem: String| Error::Device(format!("cannot bind the {} kernel: {problem}", dispatch.label));
        let mut entries = Vec::new();
        let mut access = Access { reads: Vec::new(), writes: Vec::new() };
        for Binding { name, number, is_written } in &pipeline.bindings {
            let offered = dispatch.buffers.iter().find(|(offered, _)| offered == name);
            let buffer = offered.ok_or_else(|| fault(format!("no buffer for `{name}`")))?.1.raw();
            entries.push(wgpu::BindGroupEntry { binding: *number, resource: buffer.as_entire_binding() });
            if *is_written {
                access.writes.push(buffer.clone());
            } else {
                access.reads.push(buffer.clone());
            }
        }
        let descriptor = wgpu::BindGroupDescriptor { label: None, layout: &pipeline.layout, entries: &entries };
        let bind_group =
            gpu.catching(|device| device.create_bind_group(&descriptor)).map_err(|cause| fault(cause.to_string()))?;
        Ok((bind_group, access))
    }

    pub fn weight_bytes(&self) -> u64 {
        self.dispatch.weight_bytes
    }
}

impl<E> Plan<E> {
    /// Compiles the shaders, in parallel where there are threads, and moves independent dispatches next to each other.
    pub fn compile(gpu: &Gpu, library: Library, dispatches: Vec<Dispatch<E>>) -> Result<Self> {
        Self::with_collectives(gpu, library, dispatches, Vec::new())
    }

    /// Does as [`compile`](Self::compile). No dispatch moves past one of the `collectives`, which are in their order.
    pub fn with_collectives(
        gpu: &Gpu,
        library: Library,
        dispatches: Vec<Dispatch<E>>,
        collectives: Vec<PlannedCollective<E>>,
    ) -> Result<Self> {
        #[cfg(not(target_arch = "wasm32"))]
        {
            use rayon::prelude::*;
            let variants: std::collections::HashSet<_> = dispatches.iter().map(|dispatch| &dispatch.variant).collect();
            variants.into_par_iter().try_for_each(|variant| gpu.pipeline(library, variant).map(drop))?;
        }
        let compiled = dispatches.into_iter().map(|dispatch| Entry::new(gpu, library, dispatch));
        let (entries, accesses): (Vec<_>, Vec<_>) = compiled.collect::<Result<_>>()?;
        let mut entries: Vec<Option<Entry<E>>> = entries.into_iter().map(Some).collect();
        let mut ordered = Vec::new();
        for end in collectives.iter().map(|collective| collective.position).chain([entries.len()]) {
            let (entries, accesses) = (&mut entries[ordered.len()..end], &accesses[ordered.len()..end]);
            for group in groups(accesses) {
                let first = ordered.len();
                ordered.extend(group.iter().filter_map(|index| entries[*index].take()));
                ordered[first].early_reads =
                    group[1..].iter().flat_map(|index| accesses[*index].reads.clone()).collect();
            }
        }
        Ok(Self { entries: ordered, collectives })
    }

    /// Binds the dispatches that use replaced buffers to the new ones.
    pub fn rebind(&mut self, gpu: &Gpu, replacements: &Replacements) -> Result<()> {
        for entry in &mut self.entries {
            let mut has_changed = false;
            for (_, buffer) in &mut entry.dispatch.buffers {
                has_changed |= replacements.apply(buffer);
            }
            if has_changed {
                entry.bind_group = Entry::bind(gpu, &entry.pipeline, &entry.dispatch)?.0;
            }
            for buffer in &mut entry.early_reads {
                if let Some(new) = replacements.0.get(buffer) {
                    *buffer = new.raw().clone();
                }
            }
        }
        Ok(())
    }
}
