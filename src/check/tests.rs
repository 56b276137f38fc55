use std::sync::Arc;

use super::{Checker, case::Harness, rowwise, weights::random_matrix};
use crate::{
    backend::{
        Api, DeviceChoice,
        cpu::CpuDevice,
        gpu::{
            Capabilities, CardKind, GpuDevice,
            kernels::{
                choices::{all_candidates, candidates},
                method::Method,
                tuning::{Choice, Tuning},
            },
        },
    },
    checkpoint::{FileReader, Matrix},
    error::Result,
    program::Combine,
    quant::{BlockType, Format, Tile},
};

fn open(backend: Option<Api>) -> Arc<GpuDevice> {
    let device = GpuDevice::open(&DeviceChoice { backend, ..Default::default() })
        .expect("the tests need an adapter; scripts/test installs one");
    device.set_tuning(Tuning::defaults(&device.gpu));
    device
}

fn harness(device: &Arc<GpuDevice>) -> Harness {
    Harness::new(&(device.clone() as _), &Default::default()).unwrap()
}

fn prove(device: &Arc<GpuDevice>, checks: impl FnOnce(&mut Checker) -> Result<()>) {
    let harness = &mut harness(device);
    let mut checker = Checker { harness, findings: Vec::new(), on_finding: &mut |_| {} };
    checks(&mut checker).unwrap();
    assert!(!checker.findings.is_empty());
    let failed: Vec<_> = checker.findings.iter().filter(|finding| !finding.passed).collect();
    assert!(failed.is_empty(), "{failed:#?}");
}

/// A GPU's methods are proved on a software adapter too, though it would never choose them. It takes
/// minutes to compile them all, so each format gets the smallest of each template and, if `in_turn`,
/// its turn of the others. On a GPU, `sluice check --all` proves every pair.
fn prove_gpu_methods(device: &Arc<GpuDevice>, formats: &[Format], in_turn: bool) {
    let as_a_card = Capabilities { kind: CardKind::Discrete, ..device.gpu.capabilities.clone() };
    prove(device, |checker| {
        for (turn, &format) in formats.iter().enumerate() {
            let smallest = [1, 16].map(|tokens| candidates(&as_a_card, format, tokens)[0]);
            let shared = all_candidates(&as_a_card, Format::F32);
            let is_own = |method: &Method| match shared.iter().position(|known| known == method) {
                Some(place) => in_turn && place % formats.len() == turn,
                None => true,
            };
            let mut methods = all_candidates(&as_a_card, format);
            methods.retain(|method| smallest.contains(method) || is_own(method));
            checker.products(format, false, &methods)?;
        }
        checker.products(
            Format::Bf16,
            true,
            &[1, 16].map(|tokens| candidates(&as_a_card, Format::Bf16, tokens)[0]),
        )
    });
}

#[test]
fn every_kernel_matches_its_reference() {
    let device = open(None);
    prove(&device, |checker| {
        Format::SAFETENSORS.into_iter().try_for_each(|format| checker.format(format, true))?;
        checker.other_kernels()?;
        checker.uploads()
    });
}

#[test]
fn every_block_type_matches_its_reference() {
    let device = open(None);
    let with_all_methods = [BlockType::Q4_K, BlockType::IQ4_NL];
    prove(&device, |checker| {
        BlockType::ALL
            .into_iter()
            .try_for_each(|kind| checker.format(Format::Block(kind), with_all_methods.contains(&kind)))
    });
    prove_gpu_methods(&device, &[BlockType::Q6_K, BlockType::IQ4_XS].map(Format::Block), false);
}

#[test]
fn every_method_for_gpus_matches_the_reference() {
    prove_gpu_methods(&open(None), &Format::SAFETENSORS, true);
}

#[test]
#[cfg(target_os = "linux")]
fn the_kernels_need_no_optional_feature() {
    let device = open(Some(Api::Gl));
    assert!(!device.gpu.capabilities.subgroups && !device.gpu.capabilities.half);
    prove(&device, |checker| {
        let blocks = [BlockType::Q5_K, BlockType::MXFP4, BlockType::IQ2_XS].map(Format::Block);
        Format::SAFETENSORS.into_iter().chain(blocks).try_for_each(|format| checker.format(format, false))?;
        checker.other_kernels()?;
        checker.uploads()
    });
    prove_gpu_methods(&device, &[Format::Nf4Nested], false);
}

#[test]
fn every_cpu_kernel_matches_its_reference_at_every_level() {
    let device = CpuDevice::open(Some(1), Default::default()).unwrap();
    let harness = &mut Harness::new(&device, &Default::default()).unwrap();
    let mut checker = Checker { harness, findings: Vec::new(), on_finding: &mut |_| {} };
    checker.every_level().unwrap();
    let failed = Vec::from_iter(checker.findings.iter().filter(|finding| !finding.passed));
    assert!(checker.findings.len() > 600 && failed.is_empty(), "{failed:#?}");
}

#[test]
fn a_wrong_result_is_noticed() {
    let mut harness = harness(&open(None));
    let case = rowwise::norm(&mut harness, 2, 1, 64, 64, Combine::Add).unwrap();
    assert!(case.verify(&mut harness).unwrap() <= 1.0);
    // The second run adds its result to the first's, on the device alone.
    assert!(case.verify(&mut harness).unwrap() > 1.0);
}

#[test]
fn a_saved_tuning_may_name_only_candidates() {
    let device = open(None);
    let mut tuning = Tuning::defaults(&device.gpu);
    let method = all_candidates(&device.gpu.capabilities, Format::Bf16)[1];
    assert!(tuning.choose(&device.gpu.capabilities, Choice { format: Format::Bf16, tokens: 1, method }));
    let saved = serde_json::to_string(&tuning).unwrap();
    let load = |text: &str| serde_json::from_str::<Tuning>(text).unwrap().checked(&device.gpu);
    assert_eq!(load(&saved).unwrap().method(Format::Bf16, 1), method);
    assert_eq!(load(&saved.replacen("\"rows\":", "\"rows\":99", 1)), None);
}

/// The scalar back end reads tiles too, so it must be shown to read each as the whole matrix's rows.
#[test]
fn a_tile_holds_the_same_weights_wherever_it_is_cut() {
    let decode = |matrix: &Matrix, rows: std::ops::Range<u32>, row: u32| {
        let layout = matrix.tile(rows.clone());
        let mut bytes = vec![0xff; layout.bytes as usize];
        for (at, span) in &layout.pieces {
            bytes[*at as usize..][..span.bytes as usize]
                .copy_from_slice(&FileReader::default().read_all(span).unwrap());
        }
        let mut weights = vec![0.0; matrix.cols as usize];
        Tile { format: layout.format, header: &layout.header, bytes: &bytes }
            .decode_row((row - rows.start) as usize, &mut weights);
        weights
    };
    for format in Format::all() {
        let matrix = random_matrix(format, 163, 331u32.next_multiple_of(format.col_step()), 128);
        for first in [1, 5, 33, 100, 161] {
            assert_eq!(
                decode(&matrix, first..163, 161),
                decode(&matrix, 0..163, 161),
                "{format:?} from {first}"
            );
        }
    }
}
