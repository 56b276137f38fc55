//! The runtime's memory: made to a plan, reused by every pass, and remade when the plan changes.

use std::sync::Arc;

use super::{
    directory::Directory, executor::Executor, executors::Executors, forward::Forward, mixture::Mixture,
    pressure::Pressure,
};
use crate::{
    backend::{Backend, Backends, Buffer, Device, Place, Upload},
    checkpoint::FileReader,
    error::Result,
    kv::{KvCache, KvStore},
    plan::{Division, Help, Partition, Plan, Planner, Scratch},
    trace::{Counts, Monitor},
    weights::{StreamOptions, Tiers, choose_upload, pinning_pays},
};

/// What one processor computes in.
struct Workspace {
    vectors: Buffer,
    scratch: Scratch<Buffer>,
}

/// Everything that a plan asks for, but the cache.
pub(super) struct Loaded {
    pub plan: Plan,
    division: Division,
    tiers: Tiers,
    /// The device's and, if the plan is a helped one, the CPU's.
    workspaces: Vec<Workspace>,
    directory: Option<Directory>,
}

/// A device's back end, and that of a CPU that may help it.
struct OwnedBackends {
    main: Box<dyn Backend>,
    helper: Option<Box<dyn Backend>>,
}

impl OwnedBackends {
    fn both(&mut self) -> Backends<'_> {
        Backends { main: &mut *self.main, helper: self.helper.as_deref_mut() }
    }
}

#[derive(Default)]
pub(super) enum Memory {
    #[default]
    Empty,
    /// A plan could not be carried out. What was read of the weights stays for the next.
    Unplanned(Box<Tiers>),
    Loaded(Box<Loaded>),
}

pub struct Runtime {
    pub planner: Planner,
    pub kv: KvCache,
    pub device: Arc<dyn Device>,
    pub(super) memory: Memory,
    pub(super) store: KvStore,
    pub(super) pressure: Pressure,
    backends: OwnedBackends,
    files: FileReader,
    /// The user's, or else the probe's once anything has streamed.
    upload: Option<Upload>,
}

impl Runtime {
    /// The CPU's memory is no VRAM.
    pub fn peak_vram_bytes(&self) -> u64 {
        if self.planner.machine.is_cpu { 0 } else { self.device.ledger().peak_bytes() }
    }

    /// It takes no memory but the back end's own until it has a plan.
    pub fn new(device: &Arc<dyn Device>, monitor: Monitor, planner: Planner) -> Result<Self> {
        Ok(Self {
            kv: KvCache::new(planner.cache.clone()),
            store: KvStore::new(planner.cache.clone(), planner.machine.max_binding_bytes),
            upload: planner.settings.upload,
            planner,
            device: device.clone(),
            memory: Memory::Empty,
            pressure: Pressure::default(),
            backends: OwnedBackends { main: device.clone().backend(monitor)?, helper: None },
            files: FileReader::default(),
        })
    }

    /// For a planner that has help.
    pub fn with_helper(mut self, cpu: Arc<dyn Device>) -> Result<Self> {
        self.backends.helper = Some(cpu.backend(self.monitor().clone())?);
        if let Some(Help::Auto(rates)) = &self.planner.help {
            self.upload = rates.gpu.as_ref().map(|gpu| gpu.link.upload);
        }
        Ok(self)
    }

    pub fn monitor(&self) -> &Monitor {
        self.backends.main.monitor()
    }

    /// These units of each pool, in every layer. There must be a plan with room for them.
    pub fn read_cache(&mut self, units: &[Vec<u32>]) -> Result<Vec<u8>> {
        self.store.read(&mut self.backends.both(), units)
    }

    pub fn write_cache(&mut self, units: &[Vec<u32>], content: &[u8]) -> Result<()> {
        self.store.write(&mut self.backends.both(), units, content)
    }

    pub fn division(&self) -> Option<&Division> {
        match &self.memory {
            Memory::Loaded(loaded) => Some(&loaded.division),
            _ => None,
        }
    }

    /// The totals of the work that has finished.
    pub fn counts(&self) -> Counts {
        self.monitor().trace.counts()
    }

    pub fn plan(&self) -> Option<&Plan> {
        match &self.memory {
            Memory::Loaded(loaded) => Some(&loaded.plan),
            _ => None,
        }
    }

    fn tiers(&self) -> Option<&Tiers> {
        match &self.memory {
            Memory::Empty => None,
            Memory::Unplanned(tiers) => Some(tiers),
            Memory::Loaded(loaded) => Some(&loaded.tiers),
        }
    }

    pub(super) fn partition(&self) -> Option<Partition> {
        self.tiers().map(Tiers::partition)
    }

    pub fn upload(&self) -> Upload {
        self.tiers().and_then(Tiers::upload).or(self.upload).unwrap_or_else(|| self.device.uploads()[0])
    }

    /// Does what a driver's pressure does.
    #[cfg(test)]
    pub fn set_budget(&mut self, vram_bytes: u64) {
        self.planner.machine.vram_bytes = vram_bytes;
        self.pressure.wants_new_plan = true;
    }

    #[cfg(test)]
    pub fn store(&self) -> &KvStore {
        &self.store
    }

    /// `None` without a plan.
    pub(super) fn forward<'a>(&'a mut self) -> Result<Option<Forward<'a>>> {
        let Memory::Loaded(loaded) = &mut self.memory else { return Ok(None) };
        let Loaded { plan, division, tiers, workspaces, directory } = &mut **loaded;
        self.store.relocate(&mut self.backends.both(), &self.kv.compact(&plan.units))?;
        let Backends { main, helper } = self.backends.both();
        let executor = |backend, streamers, Workspace { vectors, scratch }: &'a Workspace| Executor {
            backend,
            streamers,
            planner: &self.planner,
            plan,
            scratch,
            vectors,
        };
        let executors = Executors {
            main: executor(main, &mut tiers.main, &workspaces[0]),
            helper: helper
                .zip(tiers.helper.as_mut())
                .map(|(cpu, streamers)| executor(cpu, streamers, &workspaces[1])),
        };
        Ok(Some(Forward {
            executors,
            mixture: Mixture { cache: &mut tiers.expert_cache, directory: directory.as_mut(), division },
            store: &self.store,
            files: &mut self.files,
            processors: Vec::new(),
            staged: Default::default(),
            kv: &mut self.kv,
        }))
    }

    /// Takes on a plan that has room for all that the cache holds.
    pub fn load(&mut self, plan: Plan) -> Result<Forward<'_>> {
        self.adopt(plan)?;
        Ok(self.forward()?.expect("it has just taken on a plan"))
    }

    /// Frees before it allocates, so that the change stays within the budget too.
    pub(super) fn adopt(&mut self, plan: Plan) -> Result<()> {
        self.backends.main.release_buffers()?;
        let host_cache_bytes = self.plan().map_or(0, |plan| plan.host_cache_bytes);
        let (tiers, vectors) = match std::mem::take(&mut self.memory) {
            Memory::Empty => (None, Vec::new()),
            Memory::Unplanned(tiers) => (Some(*tiers), Vec::new()),
            Memory::Loaded(loaded) => (
                Some(loaded.tiers),
                loaded.workspaces.into_iter().map(|workspace| workspace.vectors).collect(),
            ),
        };
        let mut tiers = match tiers.filter(|tiers| tiers.partition().is(&plan.partition())) {
            Some(tiers) => tiers,
            None => Tiers::new(&*self.backends.main, &plan, &self.planner.settings)?,
        };
        let freed =
            self.free_for(&plan, &mut tiers, !plan.is_helped && plan.host_cache_bytes > host_cache_bytes);
        match freed.and_then(|()| self.allocate_for(&plan, &mut tiers, vectors)) {
            Ok((workspaces, directory)) => {
                let division = self.planner.division(&plan);
                self.memory =
                    Memory::Loaded(Box::new(Loaded { plan, division, tiers, workspaces, directory }));
                Ok(())
            }
            Err(error) => {
                self.memory = Memory::Unplanned(Box::new(tiers));
                Err(error)
            }
        }
    }

    fn free_for(&mut self, plan: &Plan, tiers: &mut Tiers, spills_more: bool) -> Result<()> {
        let backends = &mut self.backends.both();
        tiers.shrink_to(backends.main, plan)?;
        if spills_more {
            tiers.unpin(backends.main)?;
        }
        self.store.relocate(backends, &self.kv.compact(&plan.units))?;
        self.store.shrink_to(backends, plan, &self.kv.ends())?;
        backends.main.release_buffers()?;
        backends.main.resize_transfers(plan.transfer_bytes)
    }

    /// `vectors` are those that the processors have already.
    fn allocate_for(
        &mut self,
        plan: &Plan,
        tiers: &mut Tiers,
        vectors: Vec<Buffer>,
    ) -> Result<(Vec<Workspace>, Option<Directory>)> {
        let backends = &mut self.backends.both();
        let Planner { program, weights, cache, settings, machine, .. } = &self.planner;
        if let (None, Some(layout)) = (self.upload, plan.streamed_layout()) {
            // The probe works in the memory of the scratch and the transit buffers.
            tiers.free_transit(backends.main)?;
            self.upload = Some(choose_upload(&*self.device, backends.main, layout)?);
        }
        let mut had_vectors = vectors.into_iter();
        let mut workspaces = Vec::new();
        for processor in backends.processors().take(1 + usize::from(plan.is_helped)) {
            let backend = backends.of(processor);
            let vectors = match had_vectors.next() {
                Some(vectors) => vectors,
                None => {
                    let vectors =
                        backend.allocate("norms and biases", weights.vector_bytes(), Place::Device)?;
                    backend.write(
                        &vectors,
                        0,
                        bytemuck::cast_slice(&weights.read_vectors(&mut self.files)?),
                    )?;
                    vectors
                }
            };
            let scratch = Scratch::sizes(program, cache, plan.capacity)
                .allocate(|bytes| backend.allocate("activations", bytes, Place::Device))?;
            workspaces.push(Workspace { vectors, scratch });
        }
        let directory = (plan.directory_bytes > 0)
            .then(|| Directory::new(backends.main, plan.directory_bytes))
            .transpose()?;
        self.store.grow_to(backends, plan, &self.kv.ends())?;

        let (fill_caching, disk_caching) = settings.page_cache.caching(plan.layouts(), plan.spare_host_bytes);
        let upload = self.upload.unwrap_or_else(|| self.device.uploads()[0]);
        let options = StreamOptions {
            upload,
            may_fall_back: settings.upload.is_none(),
            // The cap on the link works through the readers.
            pins_tier: upload == Upload::Imported
                && settings.link_limit.is_none()
                && pinning_pays(&*self.device, backends.main, &plan.dense)?,
            least_transit_bytes: 0,
            prefetch: !settings.no_prefetch,
            fill_caching,
            disk_caching,
            is_for_cpu: machine.is_cpu,
        };
        tiers.grow(backends, plan, options, machine.max_binding_bytes)?;
        Ok((workspaces, directory))
    }

    /// A runtime for another program, for which this one makes so much room inside its budget. It must be
    /// dropped before the next reservation here, which takes the memory back.
    pub fn make_room_for(&mut self, planner: Planner, vram_bytes: u64) -> Result<Self> {
        let smaller = self.planner.with_vram(self.planner.machine.vram_bytes.saturating_sub(vram_bytes));
        let own = self.plan().map(|plan| (plan.vram_bytes, plan.demand.clone()));
        if own.as_ref().is_none_or(|own| own.0 > smaller.machine.vram_bytes) {
            // Its passes may be smaller, but its cache must be as large.
            let keeps_cache = |plan: &Plan| self.plan().is_some_and(|own| plan.units == own.units);
            match own.and_then(|own| smaller.plan(&own.1, self.partition().as_ref()).ok()).filter(keeps_cache)
            {
                Some(shrunk) => self.adopt(shrunk)?,
                None => self.unload()?,
            }
            self.pressure.wants_new_plan = true;
        }
        let mut guest = Self::new(&self.device, self.monitor().clone(), planner)?;
        guest.upload = self.upload;
        Ok(guest)
    }

    /// The cache waits on the host, and the weights are read again.
    fn unload(&mut self) -> Result<()> {
        self.backends.main.release_buffers()?;
        self.memory = Memory::Empty;
        self.store.move_to_host(&mut self.backends.both(), &self.kv.ends())?;
        self.backends.main.resize_transfers(0)
    }
}
