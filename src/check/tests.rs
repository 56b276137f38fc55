use super::*;
use crate::{
    gpu::{Backend, Capabilities, CardKind, DeviceChoice, Gpu},
    kernels::{
        choices::{all_candidates, candidates},
        tuning::Choice,
    },
};

fn open(backend: Option<Backend>) -> std::sync::Arc<Gpu> {
    Gpu::open(&DeviceChoice { device: None, backend })
        .expect("the tests need an adapter; scripts/test installs one")
}

fn prove(gpu: &std::sync::Arc<Gpu>, checks: impl FnOnce(&mut Checker) -> Result<()>) {
    let rig = &mut Rig::new(gpu, Default::default()).unwrap();
    let mut checker = Checker { rig, findings: Vec::new(), on_finding: &mut |_| {} };
    checks(&mut checker).unwrap();
    assert!(!checker.findings.is_empty());
    let failed: Vec<_> = checker.findings.iter().filter(|finding| !finding.passed).collect();
    assert!(failed.is_empty(), "{failed:#?}");
}

/// A GPU's methods are proved on a software adapter too, though it would never choose them. It takes
/// minutes to compile them all, so each format gets the smallest of each template and, if `in_turn`,
/// its turn of the others. On a GPU, `sluice check --all` proves every pair.
fn prove_gpu_methods(gpu: &std::sync::Arc<Gpu>, formats: &[Format], in_turn: bool) {
    let as_a_card = Capabilities { kind: CardKind::Discrete, ..gpu.capabilities.clone() };
    prove(gpu, |checker| {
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
    let gpu = open(None);
    prove(&gpu, |checker| {
        checker.everything(|format| all_candidates(&gpu.capabilities, format), &Tuning::defaults(&gpu))
    });
}

#[test]
fn every_method_for_gpus_matches_the_reference() {
    prove_gpu_methods(&open(None), &Format::ALL, true);
}

#[test]
#[cfg(target_os = "linux")]
fn the_kernels_need_no_optional_feature() {
    let gpu = open(Some(Backend::Gl));
    assert!(!gpu.capabilities.subgroups && !gpu.capabilities.half);
    let tuning = Tuning::defaults(&gpu);
    prove(&gpu, |checker| checker.everything(|format| tuning.methods(format), &tuning));
    prove_gpu_methods(&gpu, &[Format::Nf4Nested], false);
}

#[test]
fn a_wrong_result_is_noticed() {
    let mut rig = Rig::new(&open(None), Default::default()).unwrap();
    let case = rowwise::norm(&mut rig, 2, 1, 64, 64, Combine::Add).unwrap();
    assert!(case.verify(&mut rig, usize::MAX).unwrap() <= 1.0);
    // The second run adds its result to the first's.
    assert!(case.verify(&mut rig, usize::MAX).unwrap() > 1.0);
}

#[test]
fn a_saved_tuning_may_name_only_candidates() {
    let gpu = open(None);
    let mut tuning = Tuning::defaults(&gpu);
    let method = all_candidates(&gpu.capabilities, Format::Bf16)[1];
    assert!(tuning.choose(&gpu.capabilities, Choice { format: Format::Bf16, tokens: 1, method }));
    let saved = serde_json::to_string(&tuning).unwrap();
    let load = |text: &str| serde_json::from_str::<Tuning>(text).unwrap().checked(&gpu);
    assert_eq!(load(&saved).unwrap().method(Format::Bf16, 1), method);
    assert_eq!(load(&saved.replacen("\"rows\":", "\"rows\":99", 1)), None);
}
