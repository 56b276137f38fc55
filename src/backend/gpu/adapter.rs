//! Finds the machine's cards and picks one.

use serde::Serialize;

use super::variant::SHADERS;
use crate::{
    backend::{
        info::{Api, DeviceChoice},
        remembered::Remembered,
    },
    error::{Error, Result},
};

impl Api {
    pub(crate) fn of(info: &wgpu::AdapterInfo) -> Self {
        match info.backend {
            wgpu::Backend::Vulkan => Self::Vulkan,
            wgpu::Backend::Metal => Self::Metal,
            wgpu::Backend::Dx12 => Self::Dx12,
            _ => Self::Gl,
        }
    }
}

/// In order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CardKind {
    Discrete,
    Integrated,
    Other,
    Software,
}

impl CardKind {
    pub fn of(info: &wgpu::AdapterInfo) -> Self {
        match info.device_type {
            wgpu::DeviceType::DiscreteGpu => Self::Discrete,
            wgpu::DeviceType::IntegratedGpu => Self::Integrated,
            wgpu::DeviceType::Cpu => Self::Software,
            _ => Self::Other,
        }
    }
}

pub fn driver_of(adapter: &wgpu::Adapter) -> String {
    let info = adapter.get_info();
    format!("{} {}", info.driver, info.driver_info).trim().to_owned()
}

/// The file in which something about this adapter is kept, if there is a cache folder.
pub fn remembered(adapter: &wgpu::Adapter, subject: &str) -> Option<Remembered> {
    let info = adapter.get_info();
    let card = (&info.name, info.backend.to_str(), &info.device_pci_bus_id);
    // Metal is part of the system, and has no version of its own.
    let system_version = cfg!(target_vendor = "apple").then(|| sysinfo::System::os_version().ok());
    Remembered::new(card, (driver_of(adapter), system_version, SHADERS), subject)
}

/// One physical card, with an adapter for each backend that reaches it, the preferred one first.
pub struct Card {
    pub adapters: Vec<wgpu::Adapter>,
}

/// Every card, best first.
pub fn cards() -> Vec<Card> {
    cards_on(wgpu::Backends::PRIMARY | wgpu::Backends::GL)
}

/// Whether any card is more than a software adapter.
pub fn has_real_card() -> bool {
    let has_real = |cards: Vec<Card>| {
        cards.iter().any(|card| CardKind::of(&card.adapters[0].get_info()) != CardKind::Software)
    };
    // Loading Mesa's software drivers takes 100 MB, and on Linux a card shows in the file system.
    let nodes = ["/dev/dri", "/dev/nvidiactl", "/dev/dxg", "/dev/kgsl-3d0", "/dev/mali0", "/dev/nvgpu"];
    let names_a_driver = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_ADD_DRIVER_FILES"]
        .iter()
        .any(|name| std::env::var_os(name).is_some());
    let may_have_one = !cfg!(target_os = "linux")
        || names_a_driver
        || nodes.iter().any(|node| std::path::Path::new(node).exists());
    may_have_one && (has_real(cards_on(wgpu::Backends::PRIMARY)) || has_real(cards_on(wgpu::Backends::GL)))
}

fn cards_on(backends: wgpu::Backends) -> Vec<Card> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends,
        flags: wgpu::InstanceFlags::empty().with_env(),
        ..wgpu::InstanceDescriptor::new_without_display_handle_from_env()
    });
    let mut adapters = pollster::block_on(instance.enumerate_adapters(backends));
    adapters.retain(|adapter| {
        adapter.get_downlevel_capabilities().flags.contains(wgpu::DownlevelFlags::COMPUTE_SHADERS)
    });
    let infos: Vec<_> = adapters.iter().map(wgpu::Adapter::get_info).collect();
    group(&infos.iter().map(Identity::of).collect::<Vec<_>>())
        .into_iter()
        .map(|members| Card { adapters: members.into_iter().map(|i| adapters[i].clone()).collect() })
        .collect()
}

struct Identity<'a> {
    name: &'a str,
    pci_id: (u32, u32),
    backend: Api,
    kind: CardKind,
}

impl<'a> Identity<'a> {
    fn of(info: &'a wgpu::AdapterInfo) -> Self {
        let pci_id = (info.vendor, info.device);
        Self { name: &info.name, pci_id, backend: Api::of(info), kind: CardKind::of(info) }
    }

    /// OpenGL gives no device id, and each driver decorates the name in its own way.
    fn is_same_model(&self, other: &Self) -> bool {
        let bare = |name: &'a str| {
            let name = name.trim_start_matches("Mesa ");
            name.split(" (").next().and_then(|name| name.split('/').next())
        };
        (self.pci_id.1 != 0 && self.pci_id == other.pci_id) || bare(self.name) == bare(other.name)
    }
}

/// Sorts adapters into cards. A card that only OpenGL reaches comes last, so that the other
/// indices are the same whether or not OpenGL was asked.
fn group(adapters: &[Identity]) -> Vec<Vec<usize>> {
    let mut order: Vec<usize> = (0..adapters.len()).collect();
    order.sort_by_key(|&i| adapters[i].backend);
    let mut cards: Vec<Vec<usize>> = Vec::new();
    for index in order {
        let adapter = &adapters[index];
        let same = cards.iter_mut().find(|card| {
            adapters[card[0]].is_same_model(adapter)
                && card.iter().all(|&i| adapters[i].backend != adapter.backend)
        });
        match same {
            Some(card) => card.push(index),
            None => cards.push(vec![index]),
        }
    }
    cards.sort_by_key(|card| (adapters[card[0]].backend == Api::Gl, adapters[card[0]].kind));
    cards
}

impl DeviceChoice {
    pub(super) fn adapter(&self) -> Result<wgpu::Adapter> {
        // Loading an OpenGL driver costs time and memory, so it is the last resort.
        if let Some(adapter) = self.among(&cards_on(wgpu::Backends::PRIMARY)) {
            return Ok(adapter);
        }
        let cards = cards();
        self.among(&cards).ok_or_else(|| self.not_found(&cards))
    }

    /// The other adapters of the card that this one belongs to, unless a backend was named.
    pub(super) fn other_backends(&self, tried: &wgpu::AdapterInfo) -> Vec<wgpu::Adapter> {
        if self.backend.is_some() {
            return Vec::new();
        }
        let is_tried = |adapter: &wgpu::Adapter| adapter.get_info() == *tried;
        let card = cards().into_iter().find(|card| card.adapters.iter().any(is_tried));
        card.into_iter().flat_map(|card| card.adapters).filter(|adapter| !is_tried(adapter)).collect()
    }

    fn among(&self, cards: &[Card]) -> Option<wgpu::Adapter> {
        let index = self.device.as_ref().and_then(|text| text.parse::<usize>().ok());
        let name = self.device.as_ref().map(|text| text.to_lowercase());
        let is_chosen = |position: usize, card: &Card| match (index, &name) {
            // A number far beyond any index, such as 3070, is part of a name.
            (Some(index), _) if index < 64 => index == position,
            (_, Some(name)) => card.adapters.iter().any(|a| a.get_info().name.to_lowercase().contains(name)),
            _ => true,
        };
        (cards.iter().enumerate())
            .filter(|(position, card)| is_chosen(*position, card))
            .flat_map(|(_, card)| &card.adapters)
            .find(|adapter| self.backend.is_none_or(|backend| backend == Api::of(&adapter.get_info())))
            .cloned()
    }

    fn not_found(&self, cards: &[Card]) -> Error {
        if cards.is_empty() {
            return Error::no_adapter();
        }
        let device = self.device.iter().map(|device| format!("--device {device}"));
        let wanted: Vec<_> =
            device.chain(self.backend.map(|backend| format!("--backend {backend}"))).collect();
        let found: Vec<_> = (cards.iter().enumerate())
            .map(|(index, card)| {
                let backends: Vec<_> =
                    card.adapters.iter().map(|a| Api::of(&a.get_info()).to_string()).collect();
                format!("{index}: {} on {}", card.adapters[0].get_info().name, backends.join(", "))
            })
            .collect();
        Error::NoAdapter(format!("no adapter matches {}; choose from {}", wanted.join(" "), found.join("; ")))
    }
}

#[cfg(test)]
mod tests {
    use super::{Api::*, CardKind::*, *};

    #[test]
    fn lists_each_card_once_with_discrete_and_vulkan_first() {
        let adapter = |name, pci_id, backend, kind| Identity { name, pci_id, backend, kind };
        let adapters = [
            adapter("Microsoft Basic Render Driver", (0x1414, 0x8c), Dx12, Software),
            adapter("Intel(R) UHD Graphics 630", (0x8086, 0x3e92), Vulkan, Integrated),
            adapter("NVIDIA GeForce RTX 3070", (0x10de, 0x2484), Dx12, Discrete),
            adapter("NVIDIA GeForce RTX 3070/PCIe/SSE2", (0x10de, 0), Gl, Other),
            adapter("NVIDIA GeForce RTX 3070", (0x10de, 0x2484), Vulkan, Discrete),
            adapter("NVIDIA GeForce RTX 3070", (0x10de, 0x2484), Vulkan, Discrete),
            adapter("Mesa Intel(R) UHD Graphics 630 (CFL GT2)", (0x8086, 0), Gl, Integrated),
        ];
        assert_eq!(group(&adapters), [vec![4, 2, 3], vec![5], vec![1, 6], vec![0]]);
    }
}
